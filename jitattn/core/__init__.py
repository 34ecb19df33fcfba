"""Values, options, settings and errors. It imports nothing else of jitattn, and never torch."""
