"""Minimising a loss over the functions of a kernel, from its matrix on the training rows."""
