"""The recording: the only link between capture and analysis."""
