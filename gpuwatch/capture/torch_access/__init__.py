"""How sources watch torch's functions and read its tensors safely."""
