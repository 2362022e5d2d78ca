"""What a run does otherwise for a causal language model: its data, search, training, timing and files."""
