"""What ATen's own norms need of their arguments."""

import torch
from torch import Tensor


def aten_weight(weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """ATen cannot always differentiate a bias that comes without a weight."""
    return torch.ones_like(bias) if weight is None and bias is not None else weight
