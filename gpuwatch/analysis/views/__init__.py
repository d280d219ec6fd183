"""Groups, bins and sums the measurements for the reports. It finds no faults."""
