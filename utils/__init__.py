"""The graph, model files and system plumbing. Knows nothing of recipes."""
