"""Table files: one reader for labels, texts and `predict`."""
