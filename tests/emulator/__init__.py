"""Runs the kernels' PTX on a CPU. docs/architecture.md says what that shows, and what only a GPU can."""
