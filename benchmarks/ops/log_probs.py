"""linear_log_probs, with gradients through the log-probabilities and the entropies."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Case, passes
from xpufuse.functional import linear_log_probs

# Rows, features and classes.
HEADS = [(4, 16, 100), (256, 64, 1000), (64, 128, 8200)]
LARGE_HEADS = [(256, 576, 49152)]


def ours(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    found = linear_log_probs(x, weight, target)
    return found.log_probs + found.entropy


def stock(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    log_probs = F.linear(x, weight).float().log_softmax(-1)
    return log_probs.gather(-1, target[:, None])[:, 0] - (log_probs.exp() * log_probs).sum(-1)


def cases(dtype: torch.dtype, device: str, large: bool) -> Iterator[Case]:
    random = partial(torch.randn, dtype=dtype, device=device)
    # PyTorch's 16-bit products take minutes at the large sizes on a CPU that lacks them.
    large = dtype == torch.float32 or device != "cpu"
    for rows, features, classes in HEADS + LARGE_HEADS * large:
        target = torch.randint(classes, (rows,), device=device)
        both = partial(ours, target=target), partial(stock, target=target)
        inputs = random(rows, features), random(classes, features) / features**0.5
        yield from passes(f"{rows}×{features}→{classes}", *both, inputs)
