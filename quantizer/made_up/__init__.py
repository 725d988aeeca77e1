"""Samples that are made up from the model alone. They are seeded, so outputs repeat."""
