"""The design matrix and the factorisations built on it."""
