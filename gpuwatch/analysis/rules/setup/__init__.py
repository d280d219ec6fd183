"""Rules about the machine and its settings."""
