"""Distances between two rows. A plain function `f(a, b)` works wherever one of these does."""

from jaxsl.distances.shape_context import ShapeContext
from jaxsl.distances.vector import Cosine, Euclidean, Mahalanobis, Minkowski

__all__ = ["Cosine", "Euclidean", "Mahalanobis", "Minkowski", "ShapeContext"]
