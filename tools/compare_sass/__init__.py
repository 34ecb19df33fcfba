"""Compares the kernels' SASS between two commits: `python -m tools.compare_sass OLD [NEW]`."""
