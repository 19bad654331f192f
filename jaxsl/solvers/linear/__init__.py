"""Solvers that use the structure of a linear score: a design matrix, and a loss on each row."""
