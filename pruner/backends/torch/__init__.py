"""PyTorch, as it is and through `torch.export`."""
