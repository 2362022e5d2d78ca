"""Samples and labels, from disk to batches on the device."""
