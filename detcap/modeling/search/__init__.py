"""Fixed-shape searches over any step function."""
