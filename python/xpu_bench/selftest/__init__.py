"""`xpu-bench selftest`: what the owner of a GPU runs, and attaches to a report."""
