"""Follows an output layer's logits to their loss, through code that is in no graph."""
