"""What the hand-written kernels of all targets share."""
