"""Many architectures, trained beside stock PyTorch: `python -m benchmarks.survey`."""
