"""Where binaries come from: memory, caches, the hub or the compiler, whichever has one first."""
