"""Training, timing and reporting, for any workload."""
