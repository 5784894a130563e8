"""torch.nn.functional's operators, with an activation, a residual and further steps fused in."""

from xpufuse.ops.attention.dense import scaled_dot_product_attention
from xpufuse.ops.attention.paged_cache import write_paged_cache
from xpufuse.ops.attention.varlen import paged_attention, varlen_attention
from xpufuse.ops.conv.conv import conv1d, conv2d, conv3d
from xpufuse.ops.elementwise.embedding import embedding
from xpufuse.ops.elementwise.pointwise import pointwise
from xpufuse.ops.elementwise.rotary import rotary_embedding
from xpufuse.ops.gemm.gated import gated_linear, gated_mlp
from xpufuse.ops.gemm.linear import linear
from xpufuse.ops.gemm.matmul import matmul
from xpufuse.ops.gemm.multi_linear import multi_linear
from xpufuse.ops.loss.cross_entropy import cross_entropy
from xpufuse.ops.loss.linear_cross_entropy import linear_cross_entropy
from xpufuse.ops.loss.linear_log_probs import linear_log_probs
from xpufuse.ops.norm.batch_norm import batch_norm
from xpufuse.ops.norm.group_norm import group_norm
from xpufuse.ops.norm.row_norm import layer_norm, rms_norm
from xpufuse.ops.norm.softmax import softmax
from xpufuse.ops.quantized.linear import quantized_linear
from xpufuse.ops.quantized.shared import quantized_gated_linear, quantized_multi_linear

__all__ = [
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "embedding",
    "gated_linear",
    "gated_mlp",
    "group_norm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "matmul",
    "multi_linear",
    "paged_attention",
    "pointwise",
    "quantized_gated_linear",
    "quantized_linear",
    "quantized_multi_linear",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "softmax",
    "varlen_attention",
    "write_paged_cache",
]
