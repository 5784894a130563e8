"""Follows and steers Dynamo's trace of a capture."""
