"""Loading and launching kernels, through a small C++ library that knows nothing of attention."""
