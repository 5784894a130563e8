"""`xpu-bench doctor`. Only the probe, in a process of its own, ever imports PyTorch."""
