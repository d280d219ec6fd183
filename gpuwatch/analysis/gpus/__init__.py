"""The run's GPUs: which they are, who could see them, and who else used them."""
