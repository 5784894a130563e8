"""The `xpu-bench` command: training workloads on stock PyTorch and on xpufuse."""
