"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

import lazy_loader as _lazy

from jaxsl.runtime import keys as _keys  # noqa: F401  # Before anything is traced or edited.

__version__ = "0.2.0"

# Each name in the stub is imported when it is first used, so a job waits only for what it needs.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
