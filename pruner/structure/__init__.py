"""A model's structure, learnt by running it: its graph, its branches, and how to cut them out."""
