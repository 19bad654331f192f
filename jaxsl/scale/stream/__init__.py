"""Fitting rows that arrive in batches: stages, each of which reads all of them once."""
