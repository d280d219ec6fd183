"""NVML's readings of the GPUs. They need no torch, so the launcher can take them."""
