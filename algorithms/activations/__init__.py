"""Statistics of activations, and the ranges and channel gains that follow from them."""
