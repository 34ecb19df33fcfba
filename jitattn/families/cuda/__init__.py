"""What the hand-written kernels of all targets share, and those that append and merge on any of them."""
