"""Tools for testing the library and programs that use it."""

from xpufuse.testing.faults import inject_fault

__all__ = ["inject_fault"]
