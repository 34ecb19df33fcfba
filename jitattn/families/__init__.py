"""The families of kernels, a package for each kind of GPU or compiler, and the registry that lists them."""
