"""From a graph to CUDA and Triton source."""
