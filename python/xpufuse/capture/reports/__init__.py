"""Counts what the real calls ran, for report(), explain() and the warning."""
