"""Solvers that never write out a Hessian: they only multiply by the design and its transpose."""
