"""The workloads: their flags, networks, data and losses."""
