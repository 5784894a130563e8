"""Failures that are reported in one line."""


class BenchError(Exception):
    """Something that the user can put right. The message says what, and with which values."""


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError, so only the text tells.
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


def require_range(lowest: int, highest: int, **values: int | None) -> None:
    """Refuse any value outside [lowest, highest]. Each keyword is the name of a flag."""
    for name, value in values.items():
        if value is not None and not lowest <= value <= highest:
            bound = f"at least {lowest}" if value < lowest else f"at most {highest}"
            raise BenchError(f"--{name.replace('_', '-')} must be {bound}, but is {value}")
