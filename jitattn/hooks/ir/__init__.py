"""The graph that a traced hook becomes, which can be stored and needs no torch."""
