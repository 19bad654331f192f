"""The protocol that the verbs and the wrappers know a model by."""

import enum
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.pytree import FINITE, Domain, Pytree, require_instance
from jaxsl.core.status import Info, Status
from jaxsl.runtime.tracing import is_traced


class Task(enum.Enum):
    """What y is, which decides how it is encoded."""

    REGRESSION = enum.auto()
    BINARY = enum.auto()
    MULTICLASS = enum.auto()


class Solution(NamedTuple):
    """What a model learned: `params` for the user, and any `state` it predicts better from."""

    params: Any
    info: Info
    state: Any = None


class Model(Pytree):
    """Hyperparameters, and pure traceable methods on data that has been checked."""

    # Whether its coefficients are those of the powers of one column.
    takes_powers: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if fit := vars(cls).get("fit"):

            @functools.wraps(fit)
            def checked(self: Model, data: Any = None, *args: Any, **options: Any) -> Solution:
                if not isinstance(data, Dataset):
                    raise TypeError(
                        "A model is immutable, and is fitted by a function: write result = "
                        "sl.fit(model, X, y). jaxsl.sklearn has estimators with a fit method."
                    )
                return fit(self, data, *args, **options)

            cls.fit = checked  # type: ignore[method-assign]

    @property
    def task(self) -> Task:
        raise NotImplementedError

    @property
    def support(self) -> Domain:
        """The responses that a regression accepts."""
        return FINITE

    @property
    def table_support(self) -> Domain | None:
        """What a classifier accepts in a y that has a column for each class, if it takes one."""
        return None

    @property
    def has_many_labels(self) -> bool:
        """Whether each class is decided apart from the others."""
        return False

    def for_y(self, y: Array) -> Self:
        """The model that predicts what this kind of y holds."""
        return self

    @property
    def takes_sparse(self) -> bool:
        """Whether X may be `SparseColumns`."""
        return False

    @property
    def formula(self) -> Any:
        """The `features.Formula` that chooses a data frame's columns, if there is one."""
        return None

    @property
    def imputer(self) -> Any:
        """The `features.Impute` that fills X's gaps, if there is one."""
        return None

    @property
    def blanks_noise(self) -> bool:
        """Whether it finds, without a copy, the columns of a large X that are only rounding."""
        return False

    @property
    def shifts_with_y(self) -> bool:
        """Whether adding a number to y adds it to the scores, and changes nothing in the report."""
        return False

    @property
    def penalises_levels(self) -> bool:
        """Whether a level with no column of its own would escape a penalty, or lie nearer."""
        return False

    @property
    def penalised_terms(self) -> set[str] | None:
        """Where it `penalises_levels` of some terms alone, their names."""
        return None

    @property
    def reads_terms(self) -> bool:
        """Whether its penalty needs to know which columns make up each term."""
        return False

    @property
    def estimates_variances(self) -> bool:
        """Whether the fit depends on how many observations there are, and not on weights alone."""
        return False

    @property
    def is_mixed(self) -> bool:
        """Whether it is a pipeline whose formula has smooths or random effects."""
        return False

    def as_fitted(self, state: Any) -> Self:
        """With any hyperparameters that the fit chose, and left in its `state`."""
        return self

    @property
    def lacks_intercept(self) -> bool:
        return not getattr(self, "fit_intercept", True)

    @property
    def orders_classes(self) -> bool:
        """Whether the order of the classes is part of the model."""
        return False

    def arrange_offset(self, offset: Any) -> Any:
        """The user's offset as what is added to the scores."""
        return offset

    def arrange(self, X: Any) -> Any:
        """The user's array in the shape that the model takes."""
        if X.ndim != 2:
            hint = "; use X[:, None] for one column, or X[None] for one row" if X.ndim == 1 else ""
            raise ValueError(f"X must be (rows, columns), but its shape is {X.shape}{hint}.")
        return X

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        """On the host: refuse any `required` row of a concrete X that the model cannot use."""

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        """On the host: why `fit` itself found the data invalid, from the `state` that it left."""
        return None

    def explain_stop(self, status: Status) -> str | None:
        """What `status` means for this model, where the solvers' account would mislead."""
        return None

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        """How many rows training data can be padded to without changing the fit, if any.

        `cost` is how many times each number of X is worked on: for each score, or each fit.
        """
        return None

    def padded_columns(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        return None

    @property
    def pads_queries(self) -> bool:
        """Whether each row is scored alone and cheaply, so that spare ones do no harm."""
        return True

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        raise NotImplementedError

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        """Learn from `data`, from the parameters `init` unless they are None."""
        raise NotImplementedError

    def apply(self, params: Any, X: Columns) -> Array:
        """Score rows, before any offset: (n,) or (n, K)."""
        raise NotImplementedError

    def apply_fitted(self, params: Any, state: Any, X: Columns) -> Array:
        """Score rows as `apply` does, with the help of the `state` that `fit` left."""
        return self.apply(params, X)

    def objective(self, params: Any, data: Dataset) -> Array:
        raise TypeError(f"{type(self).__name__} is not fitted by minimising an objective.")

    def mean(self, scores: Array) -> Array:
        """A regression's prediction."""
        return scores

    def decide(self, scores: Array) -> Array:
        """A classifier's prediction, as positions in the classes."""
        index = scores > 0 if scores.ndim == 1 else jnp.argmax(scores, axis=1)
        return index.astype(jnp.int32)

    def positions(self, scores: Array) -> Array:
        """`decide`, or with many labels a row 0 and 1 for each; and -1 where a score is NaN."""
        if self.has_many_labels:
            return jnp.where(jnp.isnan(scores), -1, (scores > 0).astype(jnp.int32))
        undecided = jnp.isnan(scores).any(axis=tuple(range(1, scores.ndim)))
        return jnp.where(undecided, -1, self.decide(scores))

    def probabilities(self, scores: Array) -> Array:
        raise TypeError(f"{type(self).__name__} has no probabilities; use decision_function.")

    def log_probabilities(self, scores: Array) -> Array:
        return jnp.log(self.probabilities(scores))


def require_model(model: object, name: str = "model") -> None:
    if isinstance(model, str) or type(model).__name__ == "Formula":
        raise TypeError(
            f"{name} must be a jaxsl model, such as LogisticRegression(). A formula takes the "
            'place of y: fit(model, frame, "y ~ a + b").'
        )
    require_instance(name, model, Model, "a jaxsl model, such as LogisticRegression()")


def may_be_positive(*penalties: Any) -> bool:
    return is_traced(penalties) or any(
        p is not None and np.any(np.asarray(p) != 0) for p in penalties
    )
