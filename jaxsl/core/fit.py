"""The result of `fit`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, add_offset
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.modules import trained, unwrapped, wrapped
from jaxsl.core.pickling import keeping_width
from jaxsl.core.pytree import Axis, along, static
from jaxsl.core.schema import Roles, Schema, Source, feature_names
from jaxsl.core.status import Info
from jaxsl.core.tabular import Printable, Tabular
from jaxsl.runtime.batching import over_batch
from jaxsl.runtime.placement import can_copy, on_device
from jaxsl.runtime.tracing import is_eager, is_traced

# The shape of the origin of a fit that has seen no X, and so cannot check its width.
UNSEEN = (0, 0)


class _AsGiven:
    """A field that is stored in a form that can cross `jit`, and read as the user gave it."""

    def __get__(self, result: "Fit | None", owner: type) -> Any:
        return self if result is None else unwrapped(result._wrapped_params)

    def __set__(self, result: "Fit", params: Any) -> None:
        vars(result)["params"] = params


class Fit(Tabular):
    """A fitted model, or a batch of them with the batch axes first on every array.

    `fit` returns one, and `predict` and the other functions read it. It is an immutable pytree, and
    prints as a table. A batch comes from `jax.vmap`. Its shape is `info.status.shape`, `result[i]`
    selects from it, and `len` and a loop go by its first axis.

    Attributes:
        model: the model that was fitted, with its hyperparameters.
        params: what was learned. Each model says what its own are.
        info: the solver's report, an `Info`.
        n_dropped: how many rows `missing="drop"` deleted, or None without it.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> def ridge(l2):
        ...     return sl.fit(sl.LinearRegression(l2=l2), [[0], [1], [2]], [1, 3, 5])
        >>> path = jax.vmap(ridge)(np.array([0.0, 1.0, 2.0]))
        >>> path.info.status.shape, path.params.coef.shape
        ((3,), (3, 1))
        >>> last = path[2]
        >>> print(f"l2 {last.model.l2:.1f}, slope {last.params.coef[0]:.1f}")
        l2 2.0, slope 0.5
    """

    model: Model = along()
    params: Any = along()
    info: Info = along()
    _schema: Schema | None = static()
    _labels: Labels | None
    _state: Any = along()
    _origin: Array = along(Axis.COLUMNS)
    _used_weights: bool = static()
    _used_offset: bool = static(
        advice="the flags are for sample_weight and offset: pass each to both fits, if only as "
        "ones and zeros, or carry result.params alone"
    )
    # What the weights were said to mean, and for inference the fingerprint of the rows.
    _weights: str | None = static(default=None)
    _fingerprint: Array | None = None
    _roles: Roles | None = static(default=None)
    # Of each indicator among the training rows.
    _shares: Array | None = None
    n_dropped: Array | None = None

    # Its solver's loop is over, and adds nothing to the work of a verb that takes it.
    relative_work: ClassVar[int] = 1

    @property
    def _wrapped_params(self) -> Any:
        return vars(self)["params"]

    @property
    def _batch_ndim(self) -> int:
        return self.info.status.ndim

    @property
    def _n_kept(self) -> int:
        """How many training rows the parameters hold."""
        nodes = jax.tree.leaves(self.params, is_leaf=lambda node: hasattr(type(node), "_n_kept"))
        return next((node._n_kept for node in nodes if hasattr(type(node), "_n_kept")), 0)

    @property
    def _has_seen_X(self) -> bool:
        return self._origin.shape[self.info.status.ndim :][1:] != UNSEEN[1:]

    @property
    def classes(self) -> Array | np.ndarray | None:
        """The K labels, in the order of `predict_proba`'s columns; None for a regression.

        They stand in the order of `classes=`, else of a categorical y, else sorted.
        """
        return None if self._labels is None else self._labels.values

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """A data frame's columns once encoded, such as "sex[Male]", or a formula's; else None."""
        if self._schema is None:
            return None
        formula = self.model.formula
        return formula.feature_names(self._schema) if formula else feature_names(self._schema)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the given fields changed.

        Args:
            **fields: new values, such as `params`, `classes` with one label for each of the present
                ones, or `feature_names`. Nothing is refitted.

        Returns:
            A `Fit`.
        """
        if "params" in fields:
            # The private state restates the old parameters, and would outvote the new ones.
            fields.setdefault("_state", None)
            fields["params"] = wrapped(fields["params"])
        if "classes" in fields:
            labels = Labels.from_host(np.asarray(fields.pop("classes")))
            if self._labels is None or labels.count != self._labels.count:
                raise ValueError(f"classes must give one label for each of {self.classes}.")
            fields["_labels"] = labels
        if "feature_names" in fields:
            if self.model.formula:
                raise TypeError("A formula names its own features, so they cannot be replaced.")
            names = fields.pop("feature_names")
            fields["_schema"] = None if names is None else tuple(Source(str(n)) for n in names)
        return super().replace(**fields)

    def map(self, function: Callable[[Self], Any]) -> Any:
        """Apply a function of one `Fit` to every entry of the batch.

        Args:
            function: a traceable function that takes a single fit and returns any pytree of arrays.

        Returns:
            Its results, with the batch axes first. For a single fit, that is `function(self)`.
        """
        self._require_precision()
        return over_batch(function, self.info.status.ndim)(self)

    def __getitem__(self, index: Any) -> Self:
        self._require_precision()
        shape = self._batch_shape()
        # JAX clamps an index that is out of range and would reach past the batch axes.
        backend = jax.numpy if is_traced(index) else np
        chosen = backend.arange(np.prod(shape)).reshape(shape)[index]

        def select(leaf: Array) -> Array:
            return leaf.reshape(np.prod(shape), *leaf.shape[len(shape) :])[chosen]

        if is_eager() and can_copy(self):
            # In NumPy, which does not compile a program for each array.
            return on_device(jax.tree.map(select, jax.device_get(self)))
        return jax.tree.map(select, self)

    def __len__(self) -> int:
        return self._batch_shape()[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return jax.tree.map(keeping_width, vars(self))

    def __copy__(self) -> Self:
        # The default would take the state that is meant for pickling.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _inputs(self) -> tuple[str, ...]:
        """`feature_names`, or x0, x1 and so on."""
        n_inputs = math.prod(self._origin.shape[self.info.status.ndim :])
        names = self.feature_names
        return tuple(f"x{j}" for j in range(n_inputs)) if names is None else names

    def _report(self) -> Any:
        # It knows every model, and a first fit should not wait for them all to be imported.
        from jaxsl.reports.fits import FitReport, class_names

        given = {"weights": self._used_weights, "an offset": self._used_offset}
        extras = tuple(name for name, is_used in given.items() if is_used)
        if self.n_dropped is not None and (count := int(np.max(np.asarray(self.n_dropped)))):
            extras += (f"less {count:,} {'row' if count == 1 else 'rows'} with gaps",)
        classes = class_names(self._labels)
        model, params = trained((self.model, self._wrapped_params))
        return FitReport(
            model, params, self.info, self._inputs(), classes, extras, self._has_seen_X
        )

    def _table(self) -> Printable:
        return self._report().table()

    def _columns(self) -> dict[str, Any]:
        return self._report().columns()

    def _scores(self, X: Columns, offset: Array | None) -> Array:
        """Of a single fit, on rows that have been checked."""
        return add_offset(self.model.apply_fitted(self._wrapped_params, self._state, X), offset)

    def _require_precision(self) -> None:
        if self._origin.dtype != jax.dtypes.canonicalize_dtype(self._origin.dtype):
            raise ValueError(
                "This fit is float64, and JAX's x64 is off. Use it under `with "
                "jax.enable_x64(True):`, or set JAX_ENABLE_X64=1, so that nothing is rounded."
            )

    def _batch_shape(self) -> tuple[int, ...]:
        if not self.info.status.shape:
            raise TypeError("This Fit is a single fit, not a batch: it has no entries to select.")
        return self.info.status.shape


Fit.params = _AsGiven()
