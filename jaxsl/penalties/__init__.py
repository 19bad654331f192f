"""Penalties on the coefficients of a linear model, beyond `l1` and `l2`."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
