"""Many fits as one compiled program: resampling, searches, and tuning by gradient."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
