"""Saving a fit as one .npz file, and loading it without running any code from it."""
