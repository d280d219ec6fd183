"""Sources about torch.distributed."""
