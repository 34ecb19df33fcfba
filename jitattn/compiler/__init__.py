"""From a recipe to a binary: rendering, NVRTC and Triton. Nothing here knows of attention."""
