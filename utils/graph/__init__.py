"""A model in memory, and the ways to query and to edit it."""
