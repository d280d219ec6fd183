"""Sources about where each nn.Module ran."""
