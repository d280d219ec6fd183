"""Sources about the training loop: its steps, batches and compilations."""
