"""What all sources share. Nothing here imports torch."""
