"""Scripts for those who work on jitattn. They are not installed."""
