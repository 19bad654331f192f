"""Warnings that point at the user's own code."""

import os
import sys
import traceback
import warnings

_LIBRARIES = ("jaxsl", "jax")


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep the call that found the reason."""
    libraries = tuple(
        os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in _LIBRARIES
    )
    stack = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    own = (n for n, (frame, _) in stack if not frame.f_code.co_filename.startswith(libraries))
    warnings.warn(message, category, stacklevel=next(own, 1))
