"""Features from the user's own function."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxsl.core.dataset import Columns
from jaxsl.core.modules import unwrapped, wrapped
from jaxsl.features.base import Transform, plain


class Function(Transform):
    """The columns `f(X)` of your own function, as a step of a `Pipeline`.

    It learns nothing, so a row's features must depend on that row alone.

    Args:
        f: A traceable function from `(n, d)` to `(n, m)` or `(n,)`. The arrays of a module, or of a
            `jax.tree_util.Partial`, are leaves that `vmap` and `grad` can reach.

    Examples:
        y rises by 3 each time x doubles.

        >>> import jax.numpy as jnp, jaxsl as sl
        >>> on_logs = sl.Pipeline([sl.features.Function(jnp.log2)], sl.LinearRegression())
        >>> result = sl.fit(on_logs, [[1], [2], [4]], [0, 3, 6])
        >>> print(f"{sl.predict(result, [[8]])[0]:.2f}")
        9.00
    """

    f: Callable[[Array], Array]

    pads_queries: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not callable(self.f) or isinstance(self.f, type):
            raise TypeError(f"Function takes a function f(X), not {self.f!r}.")
        vars(self)["f"] = Partial(self.f) if jax.tree_util.all_leaves([self.f]) else wrapped(self.f)

    def apply(self, learned: Any, X: Columns) -> Columns:
        features = jnp.asarray(unwrapped(self.f)(X.dense()), X.dtype)
        if features.ndim not in (1, 2) or features.shape[0] != X.shape[0]:
            raise ValueError(
                f"Function's f must give ({X.shape[0]},) or ({X.shape[0]}, m) features, a row for "
                f"each row of X, not shape {features.shape}."
            )
        return plain(features[:, None] if features.ndim == 1 else features)
