"""One file for each command. Each imports what is heavy only when it runs."""
