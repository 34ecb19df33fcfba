"""Other libraries as backends. Each is imported, with torch, only when it is asked for by name."""
