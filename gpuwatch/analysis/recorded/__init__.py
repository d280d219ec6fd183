"""What was recorded: the job, its processes, and their stacks, modules and events."""
