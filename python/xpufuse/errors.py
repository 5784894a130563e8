"""What the library raises and warns."""


class ArgumentError(ValueError, RuntimeError):
    """Arguments that do not fit together. PyTorch raises RuntimeError for these, so it is one."""


class FallbackWarning(RuntimeWarning):
    """PyTorch is doing work that a kernel was expected to do."""
