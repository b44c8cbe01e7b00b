"""Look-ahead acquisition functions."""
