"""Records what happens in a process, with one source for each kind of data. Only analysis makes findings."""
