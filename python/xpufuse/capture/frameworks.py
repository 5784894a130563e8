"""What a training framework needs beyond its model's modules."""

from torch import nn


def adapt(model: nn.Module) -> None:
    """Called by optimize(), and before the first call of each of the model's regions."""
