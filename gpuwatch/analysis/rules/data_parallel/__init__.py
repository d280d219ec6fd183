"""Rules about nn.DataParallel."""
