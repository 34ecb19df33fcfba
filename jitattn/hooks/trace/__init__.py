"""From Python functions to a graph, and to what they capture."""
