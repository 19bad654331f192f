"""Regression for classes that have an order."""

import functools
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.pytree import NON_NEGATIVE, Pytree, number, static
from jaxsl.core.status import Status, first_status
from jaxsl.losses.cumulative import LINKS, Cumulative, class_shares, log_probabilities
from jaxsl.models.linear import Anchor, JointParams, Linear, LinearParams
from jaxsl.models.view import Change, View, Viewable
from jaxsl.models.with_penalties import Penalised
from jaxsl.penalties.evidence import as_ridge, is_chosen


class OrdinalParams(Pytree):
    """The parameters of an `OrdinalRegression`.

    Attributes:
        coef: (d,) coefficients. A positive one favours the higher classes.
        cutpoints: the K - 1 rising cutpoints between K classes.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], [1, 2, 3, 1, 2, 3]
        >>> params = sl.fit(sl.OrdinalRegression(), X, y).params
        >>> print(*(f"{cutpoint:.2f}" for cutpoint in params.cutpoints))
        -0.69 0.69
    """

    coef: Array
    cutpoints: Array


class OrdinalState(Pytree):
    """Off-centre columns make the cutpoints large, and then their differences lose digits."""

    anchor: Anchor
    gaps: Array


class OrdinalRegression(Penalised, Model, Viewable):
    r"""Regression for classes that have an order: the cumulative link model, as in R's `polr`.

    With coefficients β, rising cutpoints c, and the logistic or normal distribution function F, it
    is maximum likelihood for

    $$
    P(y \le k \mid x) = F(c_k - x^T \beta)
    $$

    The order is that of `classes=` or of a categorical y, and otherwise sorted. A row's K - 1
    scores are `X @ coef - cutpoints`: for the logit, the log odds of a class above each cutpoint.
    `predict` gives the likeliest class.

    `sl.fit` gives an `OrdinalParams` in `params`: `coef`, (d,), and `cutpoints`, (K - 1,).

    Args:
        link: "logit" for proportional odds, or "probit".
        l2: adds `l2 / 2 * |coef|^2` to the mean loss: one number, one for each feature, a dict by
            the names of terms, or "evidence". The cutpoints are never penalised.
        l1: adds `l1 * |coef|_1`: one number, one for each feature, a dict, or None.

    Examples:
        From 0 to 1, the odds of being above either cutpoint are multiplied by 3.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["low", "low", "mid", "high", "low", "mid", "high", "high"]
        >>> result = sl.fit(sl.OrdinalRegression(), X, y, classes=["low", "mid", "high"])
        >>> sl.predict(result, [[0], [1]]).tolist()
        ['low', 'high']
        >>> print(f"{np.exp(result.params.coef[0]):.2f}")
        3.00

    References:
        McCullagh (1980), "Regression models for ordinal data", *Journal of the Royal Statistical
        Society, Series B*.
    """

    link: str = static(default="logit")
    _: KW_ONLY
    l2: Any = number(NON_NEGATIVE, default=0.0, max_ndim=1, by_term=True)
    l1: Any = number(NON_NEGATIVE, default=None, max_ndim=1, by_term=True)

    penalty: ClassVar[None] = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        vars(self)["l2"] = as_ridge(self.l2)
        if self.link not in LINKS:
            raise ValueError(f"link must be one of {tuple(LINKS)}, not {self.link!r}.")

    @property
    def task(self) -> Task:
        return Task.MULTICLASS

    @property
    def orders_classes(self) -> bool:
        return True

    @property
    def takes_sparse(self) -> bool:
        return True

    def linear(self, n_classes: int) -> Linear:
        """The same model with an intercept in place of the first cutpoint."""
        gaps = (
            None
            if n_classes > 2
            else jnp.zeros(0, jnp.result_type(*jax.tree.leaves(self.l2), float))
        )
        return Linear(Cumulative(self.link, n_classes, gaps), l2=self.l2, l1=self.l1)

    def as_linear(self, params: Any, state: OrdinalState | None = None) -> JointParams:
        if not isinstance(params, OrdinalParams):
            given = type(params).__name__
            raise TypeError(f"This model's parameters hold coef and cutpoints, unlike a {given}.")
        gaps = jnp.diff(params.cutpoints) if state is None else state.gaps
        return JointParams(params.coef, -params.cutpoints[0], {"gaps": gaps})

    def from_linear(self, params: LinearParams, anchor: Any) -> tuple[OrdinalParams, Any]:
        gaps = getattr(params, "gaps", params.coef[:0])
        cutpoints = jnp.pad(jnp.cumsum(gaps), (1, 0)) - params.intercept
        return OrdinalParams(params.coef, cutpoints), anchor and OrdinalState(anchor, gaps)

    def as_fitted(self, state: OrdinalState | None) -> Self:
        return self.replace(l2=state.anchor.l2) if state and is_chosen(self.l2) else self

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        return self.linear(3).padded_rows(n_rows, n_columns, cost)

    def init_params(self, data: Dataset, key: Array | None) -> OrdinalParams:
        count = data.n_classes or 0
        shares = jnp.arange(1, count, dtype=data.X.dtype) / count
        return OrdinalParams(jnp.zeros(data.X.shape[1], data.X.dtype), LINKS[self.link][1](shares))

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        linear = self.linear(data.n_classes or 0)
        start = None if init is None else self._checked(init, data)
        return self.from_solution(linear.fit(data, start, key), data, self.estimates_variances)

    def from_solution(self, solution: Solution, data: Dataset, is_penalised: bool) -> Solution:
        """From that of `linear`. If it `is_penalised` by the evidence, it found any separation."""
        params, info, anchor = solution
        params, state = self.from_linear(params, anchor)
        is_separated = jnp.any(class_shares(data.y, data.row_weights, data.n_classes or 0) == 0)
        is_separated |= not is_penalised and self._is_sorted(params, state, data)
        status = first_status((is_separated, Status.SEPARATED), otherwise=info.status)
        return Solution(params, info.replace(status=status), state)

    def apply(self, params: OrdinalParams, X: Columns) -> Array:
        return self.apply_fitted(params, None, X)

    def apply_fitted(self, params: OrdinalParams, state: OrdinalState | None, X: Columns) -> Array:
        own = self.as_linear(params, state)
        scores = self.linear(3).apply_fitted(own, None if state is None else state.anchor, X)
        return scores[:, None] - jnp.pad(jnp.cumsum(own.gaps), (1, 0))[None]

    def objective(self, params: OrdinalParams, data: Dataset) -> Array:
        return self.linear(data.n_classes or 0).objective(self._checked(params, data), data)

    def view(self, params: Any, state: Any, data: Dataset) -> View:
        own = self.as_linear(params, state), state and state.anchor
        return self.linear(data.n_classes or 0).view(*own, data)

    def moved(self, params: Any, state: Any, change: Change) -> tuple[Any, Any]:
        own = self.as_linear(params, state), state and state.anchor
        return self.from_linear(*self.linear(len(params.cutpoints) + 1).moved(*own, change))

    def decide(self, scores: Array) -> Array:
        return super().decide(self.log_probabilities(scores))

    def probabilities(self, scores: Array) -> Array:
        return jnp.exp(self.log_probabilities(scores))

    def log_probabilities(self, scores: Array) -> Array:
        return jax.vmap(functools.partial(log_probabilities, self.link))(scores)

    def explain_stop(self, status: Status) -> str | None:
        if status != Status.SEPARATED:
            return None
        return (
            "some class has no rows, or the columns put the classes in order without fail, so the "
            "objective has no minimum. Drop the empty class, or add a penalty, such as l2=1e-4."
        )

    def _checked(self, params: Any, data: Dataset) -> JointParams:
        own = self.as_linear(params)
        if len(params.cutpoints) + 1 != data.n_classes:
            raise ValueError(
                f"{len(params.cutpoints)} cutpoints do not suit {data.n_classes} classes; if y "
                "lacks some, pass classes=."
            )
        return own

    def _is_sorted(self, params: OrdinalParams, state: OrdinalState, data: Dataset) -> Array:
        """Whether every row lies between its own class's cutpoints."""
        params, state, data = jax.lax.stop_gradient((params, state, data))
        scores = self.apply_fitted(params, state, data.X.finite())
        is_placed = (scores > 0).sum(axis=1, dtype=jnp.int32) == data.y
        is_penalised = (params.coef != 0) & self.separable(data).is_penalised()
        return jnp.all(is_placed | (data.row_weights == 0)) & ~is_penalised.any()
