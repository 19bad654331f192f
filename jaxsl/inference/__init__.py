"""Standard errors, tests, effects, diagnostics and posteriors. Each takes a Fit and its rows."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
