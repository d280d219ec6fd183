"""Shapes the evidence for the reports: folds, bins and sums it. It finds no faults."""
