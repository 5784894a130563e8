"""The families of cases. Each has seeds of its own, so that a new one changes no other's cases."""

from xpufuse.testing.random_cases import (
    attention,
    norms,
    optimizers,
    products,
    quantized,
    vocabulary,
)
from xpufuse.testing.random_cases.case import Case, Family
from xpufuse.testing.random_cases.dice import Dice

FAMILIES: dict[str, Family] = {
    "linear": products.linear,
    "linear_chain": products.linear_chain,
    "matmul": products.matmul,
    "conv1d": products.convolution_chain(1),
    "conv2d": products.conv2d,
    "conv2d_chain": products.convolution_chain(2),
    "conv3d": products.convolution_chain(3),
    "pointwise": products.pointwise,
    "gated": products.gated,
    "multi_linear": products.multi_linear,
    "group_norm": norms.group_norm,
    "batch_norm": norms.batch_norm,
    "layer_norm": norms.row_norm("layer_norm"),
    "rms_norm": norms.row_norm("rms_norm"),
    "softmax": norms.softmax,
    "rotary_embedding": norms.rotary,
    "cross_entropy": vocabulary.cross_entropy,
    "linear_cross_entropy": vocabulary.linear_cross_entropy,
    "linear_log_probs": vocabulary.linear_log_probs,
    "embedding": vocabulary.embedding,
    "attention": attention.dense,
    "varlen_attention": attention.varlen,
    "paged_attention": attention.paged,
    "quantized_linear": quantized.quantized_linear,
    "quantized_shared_input": quantized.shared_input,
    "optimizers": optimizers.optimizer,
}


def case_for(family: str, seed: int) -> Case:
    return FAMILIES[family](Dice(seed))
