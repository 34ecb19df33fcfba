"""Times jitattn beside its peers on one GPU. docs/performance.md gives the method."""
