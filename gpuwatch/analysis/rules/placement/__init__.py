"""Rules about the devices that a model is on."""
