"""The real servers on a GPU, beside their default backends."""
