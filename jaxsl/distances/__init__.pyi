from .shape_context import ShapeContext
from .vector import Cosine, Euclidean, Mahalanobis, Minkowski

__all__ = ["Cosine", "Euclidean", "Mahalanobis", "Minkowski", "ShapeContext"]
