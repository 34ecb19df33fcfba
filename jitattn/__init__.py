"""A JIT compiler and cache for attention kernels."""
