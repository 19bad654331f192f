from .base import Penalty
from .evidence import Evidence
from .structured import Bounds, GroupL1, Quadratic

__all__ = ["Bounds", "Evidence", "GroupL1", "Penalty", "Quadratic"]
