"""Where a model is to run: one JSON profile for each target."""
