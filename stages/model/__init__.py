"""The starting model: from a source and a checkpoint to a module, and the input that it takes."""
