"""`export`: a model as C source for TFLite Micro."""
