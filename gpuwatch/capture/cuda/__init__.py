"""Sources about CUDA in this process: its devices, contexts, streams and memory."""
