"""Sources about the CPU, the host's memory and child processes. They need no torch."""
