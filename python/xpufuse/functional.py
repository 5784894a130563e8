"""torch.nn.functional's operators, with an activation and a residual fused in."""

from xpufuse.ops.conv2d import conv2d
from xpufuse.ops.group_norm import group_norm
from xpufuse.ops.linear import linear

__all__ = ["conv2d", "group_norm", "linear"]
