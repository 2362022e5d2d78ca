"""A user's own batches: walked in a way that can be repeated, and sampled into a pool."""
