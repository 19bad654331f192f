"""The base of a model of one's own, which works on plain arrays."""

import inspect
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core import model as protocol
from jaxsl.core.dataset import Columns, Dataset, replace_rows
from jaxsl.core.model import Solution, Task
from jaxsl.core.modules import trained, unwrapped, wrapped
from jaxsl.core.status import Info, Status, first_status

_TASKS = {"regression": Task.REGRESSION, "binary": Task.BINARY, "multiclass": Task.MULTICLASS}


class Model(protocol.Model):
    """The base class for a model of your own, which works on plain arrays.

    Subclass it and write `learn` and `scores`. Then `fit`, selection and the wrappers take it.
    Define `probabilities(scores)`, giving (n, K), to allow `predict_proba`; or `mean(scores)` where
    a regression's prediction is not its score.

    A subclass is a frozen dataclass. Its fields are the arguments of its constructor, and are
    traceable hyperparameters, unless declared `dataclasses.field(metadata={"static": True})`. A
    field may not take the name of one of the base's methods or properties, such as `mean`.

    `sl.fit` gives what `learn` returns in `params`. The status is `CONVERGED`, or `NONFINITE` if
    that holds NaN. The model takes no offset.

    Attributes:
        kind: set on the class. "regression", the default; "binary", where y is -1 or +1 and a row
            has one score; or "multiclass", where y is one-hot and a row has K scores.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxsl as sl
        >>> class NearestMean(sl.Model):
        ...     kind = "multiclass"
        ...
        ...     def learn(self, X, y, weight, key):
        ...         members = weight[:, None] * y
        ...         return members.T @ X / members.sum(axis=0)[:, None]
        ...
        ...     def scores(self, means, X):
        ...         return -jnp.sum((X[:, None] - means[None]) ** 2, axis=2)
        >>> result = sl.fit(NearestMean(), [[0], [2], [10]], ["low", "low", "high"])
        >>> sl.predict(result, [[5], [6]]).tolist()
        ['low', 'high']
    """

    kind: ClassVar[str] = "regression"

    def __init_subclass__(cls) -> None:
        # Such a field would hide the method from the verbs, or take it for its default.
        for name in inspect.get_annotations(cls):
            if name != "kind" and hasattr(Model, name):
                raise TypeError(
                    f"{cls.__name__} cannot have a field called {name!r}, since every model has a "
                    "method or property of that name. Rename the field."
                )
        super().__init_subclass__()

    def learn(self, X: Array, y: Array, weight: Array, key: Array | None) -> Any:
        """Learn the parameters from the training rows. It is compiled, and may be mapped.

        Args:
            X: (n, d) finite floats.
            y: as `kind` says: (n,) or (n, K) responses, (n,) of -1 and +1, or (n, K) one-hot.
            weight: (n,) repeat counts. A row of weight zero must have no effect, since folds and
                wrappers delete rows so.
            key: the one given to `fit`, or None.

        Returns:
            The parameters, as any pytree of arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn(X, y, weight, key).")

    def scores(self, params: Any, X: Array) -> Array:
        """Score rows. It is compiled, and may be mapped.

        Args:
            params: what `learn` returned.
            X: (n, d) floats.

        Returns:
            An (n,) or (n, K) array, shaped as y is in `learn`. A positive score favours the later
                of two classes, and of K scores the largest decides.
        """
        raise NotImplementedError(f"{type(self).__name__} must define scores(params, X).")

    @property
    def task(self) -> Task:
        if not isinstance(self.kind, str) or self.kind not in _TASKS:
            raise ValueError(f"kind must be one of {list(_TASKS)}, not {self.kind!r}.")
        return _TASKS[self.kind]

    @property
    def pads_queries(self) -> bool:
        return False  # `scores` sees all the rows at once, and may count them.

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        shapes = jax.eval_shape(lambda: self.fit(data, None, key).params)
        return jax.tree.map(jnp.zeros_like, shapes)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        if data.offset is not None:
            raise TypeError(f"{type(self).__name__} takes no offset.")
        X = data.mask_deleted_rows().dense()
        weight = data.row_weights
        y = data.y
        if self.task is Task.REGRESSION:
            y = replace_rows(~jnp.isfinite(y).reshape(len(y), -1).all(axis=1), y, weight)
        elif self.task is Task.BINARY:
            y = jnp.where(y > 0, 1, -1).astype(X.dtype)
        else:
            y = jax.nn.one_hot(y.clip(0), data.n_classes or 0, dtype=X.dtype)
        params = jax.tree.map(jnp.asarray, wrapped(self.learn(X, y, weight, key)))
        shape = jax.eval_shape(self.apply, params, data.X).shape
        if shape != y.shape:
            raise ValueError(f"scores must give shape {y.shape} for these rows, not {shape}.")
        has_nan = jnp.array([jnp.isnan(n).any() for n in jax.tree.leaves(trained(params))]).any()
        status = first_status((has_nan, Status.NONFINITE), otherwise=Status.CONVERGED)
        zero = jnp.zeros((), X.dtype)
        return Solution(params, Info(status, jnp.int32(0), zero, zero))

    def apply(self, params: Any, X: Columns) -> Array:
        return jnp.asarray(self.scores(unwrapped(params), X.dense()), X.dtype)
