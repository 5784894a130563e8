"""Tools for testing the library and programs that use it."""

from xpufuse.testing.captured import captured_flops
from xpufuse.testing.faults import inject_fault

__all__ = ["captured_flops", "inject_fault"]
