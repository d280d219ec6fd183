"""Starts the user's command, and switches capture on inside each of its processes."""
