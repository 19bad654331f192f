"""Transforms of X, for `Pipeline`. Each learns from the weighted training rows alone."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
