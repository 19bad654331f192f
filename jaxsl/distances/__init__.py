"""Distances between two rows. A plain function `f(a, b)` works wherever one of these does."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
