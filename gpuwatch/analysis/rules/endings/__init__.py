"""Rules about a run that did not finish."""
