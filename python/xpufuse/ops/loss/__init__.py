"""Cross-entropy and log-probabilities, of logits or of the output layer that makes them."""
