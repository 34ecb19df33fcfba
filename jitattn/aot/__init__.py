"""Building ahead of time all that a model needs: warm-up files, model configs, lockfiles and the parallel build."""
