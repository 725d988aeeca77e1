"""Packs: small downloads of a model, or of an update to one."""
