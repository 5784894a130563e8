"""The operators, a file each, and the machinery that chooses how each call runs."""
