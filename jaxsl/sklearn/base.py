"""What the classifier and the regressor share: parameters, precision and scikit-learn's checks."""

import numbers
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self

import jax
import narwhals as nw
import numpy as np
from jax import Array
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsl.api.fitting import fit
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, require_model
from jaxsl.core.pytree import Pytree, fields_of
from jaxsl.inputs.labels import encode_labels, require_order
from jaxsl.inputs.vectors import declared_order, read_numbers
from jaxsl.models.lda import LDAParams
from jaxsl.models.linear import LinearParams
from jaxsl.models.one_vs_rest import OneVsRest
from jaxsl.selection.settings import with_settings
from jaxsl.sklearn import abilities
from jaxsl.solvers.optax import Optax

_NESTED = "model__"


class _WeightsOnlyAsRepeats:
    """A `fit` that has no `sample_weight` where a weight would not repeat its row.

    Boosting and bagging read the signature to learn whether they may resample by weights.
    """

    def __init__(self, weighted: Callable[..., Any]) -> None:
        self.weighted = weighted

    def __get__(self, estimator: "Estimator | None", owner: type | None = None) -> Any:
        if estimator is None:
            return self.weighted
        if abilities.weights_are_repeats(estimator.model):
            return MethodType(self.weighted, estimator)
        return estimator._fit_unweighted


class Estimator(BaseEstimator):
    """The base of `Classifier` and `Regressor`."""

    result_: Fit

    def __init__(self, model: Model, *, random_state: Any = 0) -> None:
        self.model = model
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, the model's hyperparameters too, such as `model__loss__q`."""
        return super().get_params(deep) | (dict(_nested(self.model, _NESTED)) if deep else {})

    def set_params(self, **params: Any) -> Self:
        """A nested name replaces `model` with a changed copy, since models are immutable."""
        nested = {name: value for name, value in params.items() if name.startswith(_NESTED)}
        super().set_params(**{name: params[name] for name in params.keys() - nested})
        paths = {name.removeprefix(_NESTED).replace("__", "."): nested[name] for name in nested}
        self.model = with_settings(self.model, paths)
        return self

    @_WeightsOnlyAsRepeats
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, in float64 unless X is a float32 array.

        Args:
            X: (n, d) rows: an array, a data frame, or a sparse matrix where the model takes one.
            y: their labels or responses, paired with the rows by position.
            sample_weight: (n,) repeat counts, or one number. Weights that sum to 1, as boosting's
                do, are scaled so that the positive ones have a mean of 1. For k-NN, where a weight
                is not a repeat count, the signature does not list this argument.

        Returns:
            This estimator, with the fit in `result_`.
        """
        return self._fit(X, y, sample_weight)

    @property
    def n_iter_(self) -> int:
        """The steps that the solver took."""
        return int(self.result_.info.n_iter)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = abilities.takes_sparse(self.model)
        return tags

    def get_metadata_routing(self) -> Any:
        """Weights that would not repeat their rows are routed to `fit` only on request."""
        routing = super().get_metadata_routing()
        is_unset = routing.fit.requests.get("sample_weight") is None
        if is_unset and not abilities.weights_are_repeats(self.model):
            routing.fit.add_request(param="sample_weight", alias=False)
        return routing

    def _fit_unweighted(self, X: Any, y: Any, **requested: Any) -> Self:
        return self._fit(X, y, **requested)

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        require_model(self.model)
        target = self._read_y(y)
        classes = None
        if self.model.orders_classes:
            declared = declared_order(y)
            labels = encode_labels(target, None, self.model.task, None, declared=declared)[1]
            require_order(labels, declared)
            classes = None if declared is None else np.asarray(labels.values)
        X = self._read_X(X, reset=True)
        is_frame = nw.dependencies.is_into_dataframe(X)
        x64 = is_frame or X.dtype != np.float32
        weight = _read_weight(sample_weight, len(target))
        with jax.enable_x64(x64):
            # Rows pair by position, whatever their indexes say.
            result = fit(
                self.model, X, target, sample_weight=weight, classes=classes, key=self._key()
            )
            # In NumPy, because unpickling a JAX array outside this block would round it.
            self.result_ = jax.device_get(result)
            self._x64 = x64
            self._y_dtype = target.dtype
        self._note_target(target)
        return self

    def _read_y(self, y: Any) -> np.ndarray:
        raise NotImplementedError

    def _note_target(self, y: np.ndarray) -> None:
        """Keep whatever of y the fit does not."""

    def _read_X(self, X: Any, reset: bool) -> Any:
        """A data frame is left to jaxsl, which knows what to do with text."""
        return validate_data(
            self,
            X,
            reset=reset,
            skip_check_array=nw.dependencies.is_into_dataframe(X),
            accept_sparse=abilities.takes_sparse(self.model) and "csr",
            dtype=(np.float64, np.float32),
            allow_nd=True,
            ensure_min_samples=2 if reset else 1,
        )

    def _read(self, verb: Callable[[Fit, Any], Any], X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._read_X(X, reset=False)
        with jax.enable_x64(self._x64):
            return np.array(verb(self.result_, X))

    def _linear(self, name: str) -> np.ndarray:
        """`coef` or `intercept`, with any axis over the scores first."""
        check_is_fitted(self)
        model = self.result_.model
        params = self.result_.params
        if isinstance(params, LinearParams | LDAParams):
            return np.array(getattr(params, name)).T
        members = params.members if isinstance(model, OneVsRest) else None
        if isinstance(members, LinearParams | LDAParams) and members.intercept.ndim == 1:
            return np.array(getattr(members, name))
        raise AttributeError(f"{type(model).__name__} is not linear in X, so it has no {name}_.")

    def _key(self) -> Array:
        if isinstance(self.random_state, numbers.Integral):
            return jax.random.key(int(self.random_state))
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))


def _read_weight(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weight = np.asarray(read_numbers("sample_weight", sample_weight))
    weight = weight if weight.ndim else np.full(n_rows, weight)
    # Boosting's weights sum to one. As counts they would be a single row to Firth or QDA.
    if np.isclose(weight.sum(), 1):
        return weight * np.count_nonzero(weight)
    return weight


def _nested(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    children: dict[Any, Any] = {}
    if isinstance(node, Pytree):
        children = {f.name: getattr(node, f.name) for f in fields_of(node) if f.init}
        children |= node.arguments if isinstance(node, Optax) else {}
    elif isinstance(node, tuple) and all(isinstance(item, Pytree) for item in node):
        children = dict(enumerate(node))
    for name, child in children.items():
        yield f"{prefix}{name}", child
        yield from _nested(child, f"{prefix}{name}__")
