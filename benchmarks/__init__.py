"""Each operator beside PyTorch, over small, odd and large shapes: `python -m benchmarks`."""
