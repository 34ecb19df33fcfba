"""score_mod and mask_mod: from Python functions to a graph that every backend can run."""
