"""Running models on LiteRT, and scoring their outputs."""
