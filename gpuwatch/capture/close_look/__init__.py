"""Sources that run only while a GPU is often idle, when the time that they take costs little."""
