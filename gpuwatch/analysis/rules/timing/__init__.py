"""Rules about what the host did while a GPU was idle."""
