"""Any loss on a linear score."""

import importlib
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Solution
from jaxsl.core.pytree import NON_NEGATIVE, Along, Axis, Pytree, along, number, static
from jaxsl.core.status import Info, Status, translated
from jaxsl.linalg.affine import Tiled, scores_from
from jaxsl.losses.base import Loss, mean_loss
from jaxsl.losses.classification import Logistic, Probit, Softmax
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import Likelihood, coordinates_of, fitted_loss, unknowns, values_at
from jaxsl.models.loss_based import LossBased, missing_class_hint
from jaxsl.models.view import Change, Own, View, Viewable
from jaxsl.models.with_penalties import Penalised
from jaxsl.penalties.base import as_penalty
from jaxsl.penalties.evidence import as_ridge, is_chosen
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon
from jaxsl.runtime.sizes import padded_size, padded_width
from jaxsl.solvers.base import WIDE_COLUMNS, Iterative, Report, Solver

if TYPE_CHECKING:
    from jaxsl.solvers.linear.problem import LinearProblem

_PENALTY = Along((Axis.COLUMNS,), is_spread=True)


class LinearParams(Pytree):
    """The parameters of the score `X @ coef + intercept`.

    A linear model's fit has them in `params`. Build them yourself for `from_params`, `apply`,
    `objective` or `init=`.

    Attributes:
        coef: (d,), or (d, K) for K classes or outputs.
        intercept: (), or (K,).

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> params = sl.LinearParams(coef=np.array([2.0]), intercept=1.0)
        >>> sl.apply(sl.LinearRegression(), params, [[0], [1], [2]]).tolist()
        [1.0, 3.0, 5.0]
    """

    coef: Array = along(Axis.COLUMNS)
    intercept: Array


class JointParams(LinearParams):
    """A linear model's parameters, with the estimates of its loss's own.

    A fit has them when the loss leaves a parameter to be estimated, as
    `losses.NegativeBinomial(alpha=None)` does.

    Attributes:
        coef: as in `LinearParams`.
        intercept: as in `LinearParams`.
        own: the loss's estimates, by name. Each is an attribute too: `params.alpha`.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Linear(sl.losses.NegativeBinomial(alpha=None))
        >>> params = sl.fit(model, [[0], [0], [1], [1]], [0, 8, 1, 15]).params
        >>> print(f"{params.coef[0]:.2f}", list(params.own))
        0.69 ['alpha']
    """

    own: dict[str, Array]

    def __getattr__(self, name: str) -> Array:
        if name not in vars(self).get("own", ()):
            raise AttributeError(f"These parameters have no {name!r}.")
        return self.own[name]


class Anchor(Pytree):
    """A typical training row, and its score `level + above_level`.

    Scores are measured from here, because the intercept of off-centre columns is a difference of
    large numbers.

    Attributes:
        remainder: what rounding took off `coef`, where a fit needed float64. Scores then need it
            too, as they are differences of large terms.
        l2: what the evidence chose, if it was asked to.
    """

    row: Columns = along(Axis.COLUMNS)
    level: Array
    above_level: Array
    remainder: Array | None = along(Axis.COLUMNS, default=None)
    l2: Any = None

    @property
    def _batch_ndim(self) -> int:
        return self.row.values.ndim - 1


class Linear(Penalised, LossBased, Viewable):
    r"""A linear score under any loss, with optional L2 and L1 penalties.

    The score is `X @ coef + intercept`, and the loss says what y is and what a score means: a GLM,
    a robust or quantile regression, or a support vector machine. With weights w, coefficients β and
    intercept b, the fit minimises

    $$
    \frac{\sum_i w_i \, \mathrm{loss}(x_i^T \beta + b, y_i)}{\sum_i w_i}
    + \frac{l_2}{2} \sum_j \beta_j^2 + l_1 \sum_j |\beta_j|
    $$

    The penalties are in the units of X's columns, which are not standardised. For scikit-learn's
    `C`, take `l2 = 1 / (C * n)`.

    `sl.fit` gives a `LinearParams` in `params`: `coef`, (d,) or (d, K), and `intercept`, () or
    (K,). If the loss has parameters of its own to estimate, it gives a `JointParams`.

    Args:
        loss: one of `jaxsl.losses`, or a plain function `loss(score, y)` of one row.
        l2: the ridge penalty: one number, one for each feature, or a dict by the names of terms.
            For a regression's K outputs it may be (1, K) or (d, K). With "evidence", or a
            `penalties.Evidence`, the data choose it. The intercept is never penalised.
        l1: the lasso penalty: one number, one for each feature, a dict, or None. It sets some
            coefficients to exactly zero, and needs a smooth loss and the default solver.
        fit_intercept: if False, the intercept is zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`.
        penalty: what to add to the objective: one of `jaxsl.penalties`, a smooth function of
            `coef`, or a list of those. It needs a smooth loss and the default solver.

    Examples:
        A Poisson regression of counts that double at each step:

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.Linear(sl.losses.Poisson()), [[0], [1], [2]], [3, 6, 12])
        >>> print(f"{np.exp(result.params.intercept):.2f} * {np.exp(result.params.coef[0]):.2f}^x")
        3.00 * 2.00^x

        The absolute loss is not moved by one outlier:

        >>> X, y = [[0], [1], [2], [3], [4]], [1, 3, 50, 7, 9]
        >>> result = sl.fit(sl.Linear(sl.losses.Absolute()), X, y)
        >>> print(f"{result.params.intercept:.2f} + {result.params.coef[0]:.2f} x")
        1.00 + 2.00 x

    References:
        McCullagh and Nelder (1989), *Generalized Linear Models*, 2nd ed., Chapman and Hall.
    """

    loss: Loss
    _: KW_ONLY
    # A ridge on each padding column keeps the Hessian definite.
    l2: Any = number(
        NON_NEGATIVE, default=0.0, max_ndim=2, by_term=True, along=_PENALTY._replace(fill=1)
    )
    l1: Any = number(NON_NEGATIVE, default=None, max_ndim=1, by_term=True, along=_PENALTY)
    fit_intercept: bool = static(default=True)
    solver: Solver | None = None
    penalty: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(l2=as_ridge(self.l2), penalty=as_penalty(self.penalty))

    @property
    def blanks_noise(self) -> bool:
        return True

    @property
    def takes_sparse(self) -> bool:
        return True

    @property
    def shifts_with_y(self) -> bool:
        # A history, or steps in the user's coordinates, would show where the intercept began.
        shows_steps = isinstance(self.solver, Iterative) and (
            self.solver.history or self.solver.steps_as_given
        )
        return self.fit_intercept and self.loss.depends_on_residual and not shows_steps

    def as_fitted(self, state: Anchor | None) -> Self:
        return self.replace(l2=state.l2) if state and is_chosen(self.l2) else self

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.solver and self.solver.runs_epochs:
            return None  # Spare rows would change the minibatches.
        if n_columns > WIDE_COLUMNS and n_columns > n_rows:
            return None  # Wide data is solved in the space of its rows, which would grow.
        return padded_size(
            n_rows, (n_columns + 1) * cost * getattr(self.solver, "relative_work", 1)
        )

    def padded_columns(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.reads_terms:
            return None
        # Other solvers are asked for by their steps, which optax may draw at random.
        is_auto = not self.solver or (self.solver.is_automatic and not self.solver.history)  # type: ignore[attr-defined]
        return padded_width(n_columns, n_rows * cost) if is_auto and n_columns else None

    def init_params(self, data: Dataset, key: Array | None) -> LinearParams:
        shape = self.score_shape(data)
        dtype = data.X.dtype
        zeros = jnp.zeros((data.X.shape[1], *shape), dtype), jnp.zeros(shape, dtype)
        if not unknowns(self.loss):
            return LinearParams(*zeros)
        return JointParams(*zeros, values_at(self.loss, self._first_guess(data)))

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        if is_chosen(self.l2):
            from jaxsl.models.hierarchical import fit_by_evidence

            return fit_by_evidence(self, data)
        if self.penalty is not None:
            from jaxsl.models.penalised import fit_penalised

            return fit_penalised(self, data, init)
        return _fitting().fit(self, data, init, key)

    def problem(self, data: Dataset) -> "LinearProblem":
        """The objective on centred columns, for solvers and inference."""
        return _fitting().problem_of(self, data)

    def start(self, problem: "LinearProblem", data: Dataset, init: Any) -> Array | None:
        """The user's parameters in the problem's coordinates."""
        return None if init is None else problem.from_user(self.stack(self.checked(init, data)))

    def solution(self, problem: "LinearProblem", data: Dataset, x: Array, info: Info) -> Solution:
        """A solver's answer in the user's coordinates."""

        def as_params(x: Array) -> LinearParams:
            return self.unstack(problem.to_user(x), problem.rows.score_shape)

        report = Report.of(x, info)
        info = report.plain().replace(history=translated(info.history, as_params))
        params = as_params(x)
        shape = problem.rows.score_shape
        level = above = jnp.zeros(shape, x.dtype)
        if problem.centring is not None:
            level, above = problem.centring.response.reshape(shape), x[0].reshape(shape)
        remainder = self.unstack(report.remainder[: len(x)], shape).coef
        row = Columns(problem.design.centre, data.X.origin)  # type: ignore[arg-type]
        return Solution(params, info, Anchor(row, level, above, remainder))

    def _first_guess(self, data: Dataset, init: Any = None) -> Array:
        y, weights, given = lax.stop_gradient((self.target(data), data.normalised_weights, init))
        cold = coordinates_of(self.loss, self.loss.first_guess(y, weights), weights.dtype)
        if not isinstance(given, JointParams):
            return cold
        # At the edge of its range a parameter has no slope to follow.
        warm = coordinates_of(self.loss, given.own, weights.dtype)
        return jnp.where(jnp.isfinite(warm) & (warm != 0), warm, cold)

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        return None if self.penalty is None else "Some lower bound is above its upper bound."

    def explain_stop(self, status: Status) -> str | None:
        return self.loss.separation if status == Status.SEPARATED else None

    def apply(self, params: LinearParams, X: Columns) -> Array:
        require_params(params, X.shape[1])
        return X.values @ params.coef + (params.intercept + X.origin @ params.coef)[None]

    def apply_fitted(self, params: LinearParams, state: Anchor | None, X: Columns) -> Array:
        if state is None:
            return self.apply(params, X)
        # Else XLA finds these anew for each row.
        above, level = lax.optimization_barrier((state.above_level, state.level))
        scores = scores_from(state.row, X, params.coef) + above[None] + level[None]
        if state.remainder is None or scores.dtype == jnp.float64:
            return scores
        arguments = bool(self.loss.is_shift_invariant), Tiled(X), state, params.coef
        rough = lax.stop_gradient(scores)
        is_rough = jnp.any(state.remainder != 0)
        return only_if(is_rough, lambda: _exact_scores(*arguments) + (scores - rough), scores)

    def objective(self, params: LinearParams, data: Dataset) -> Array:
        params = self.checked(params, data)
        scores = self.apply(params, data.X.finite())
        penalty = self.penalty_at(params, data)
        if not unknowns(self.loss):
            return self.mean_loss(scores, data) + penalty
        whole = Likelihood(fitted_loss(self.loss, params))
        scores = add_offset(scores, data.offset)
        return mean_loss(whole, scores, self.target(data), data.normalised_weights) + penalty

    def penalty_at(self, params: LinearParams, data: Dataset) -> Array:
        if np.ndim(self.l2) == 2:
            ridge = jnp.sum(self.l2 * params.coef**2) / 2
            return ridge + self.replace(l2=0.0).penalty_at(params, data)
        others = sum(penalty.value(params.coef) for penalty in self.penalties_for(data))
        return self.replace(penalty=None).separable(data).value(params.coef) + others

    def view(self, params: Any, state: Anchor | None, data: Dataset) -> View:
        if self.penalty is not None:
            return self._view_within_bounds(params, state, data)
        own = None
        if unknowns(self.loss) and not self.loss.has_robust_scale:
            own = Own(self.loss, coordinates_of(self.loss, params.own, data.X.dtype))
        problem = self.replace(loss=fitted_loss(self.loss, params)).problem(data)
        coef = self.stack(params)
        x = problem.from_user(coef)
        to_user = jnp.eye(len(coef), dtype=coef.dtype)
        centre = None
        if problem.centring is not None and problem.design.centre is not None:
            centre = Columns(problem.design.centre, data.X.origin)
            to_user = to_user.at[0, 1:].set(-problem.centring.columns)
            if state is not None:
                moved = centre.replace(values=centre.values[None]).relative_to(state.row)[0]
                level = state.level.ravel() - problem.centring.response
                x = coef.at[0].set(level + state.above_level.ravel() + moved @ coef[1:])
        response = None
        if data.n_classes is None and not self.loss.score_names:
            response = problem.y.reshape(len(data.y), -1)
            response = response if problem.offset is None else response - problem.offset
        rows = data.row_weights, response, centre
        return View(problem, x, coef, to_user, *rows, self.fit_intercept, own=own)

    def _view_within_bounds(self, params: Any, state: Anchor | None, data: Dataset) -> View:
        """A coefficient that is at a bound is held there, as by an endless ridge."""
        view = self.replace(penalty=None).view(params, state, data)
        problem = view.problem
        at_bound = jnp.stack([each.holds(params.coef) for each in self.penalties_for(data)]).any(0)  # type: ignore[attr-defined]
        if at_bound.ndim > 1:
            raise TypeError("Inference with Bounds takes one score a row; use a bootstrap.")
        is_held = jnp.pad(at_bound, (int(self.fit_intercept), 0))
        sizes = problem.design.largest_entries(problem.weights) ** 2
        ridge = problem.penalty.quadratic() + is_held * jnp.clip(1e12 * sizes, 1, 1e30)
        problem = problem.replace(penalty=Ridge(ridge))
        return view.replace(problem=problem, has_same_objective=False, is_held=is_held)

    def moved(self, params: Any, state: Anchor | None, change: Change) -> tuple[Any, Any]:
        if state is not None and change.centre is not None:
            row = state.row.replace(values=state.row.values[None]).relative_to(change.centre)[0]
            rise = (change.x[0] + row @ change.x[1:]).reshape(state.above_level.shape)
            state = state.replace(above_level=state.above_level + rise)
        return change.applied_to(params), state

    def stack(self, params: LinearParams) -> Array:
        """The parameters as one (columns, K) matrix, with any intercept first."""
        coef = params.coef.reshape(len(params.coef), params.intercept.size)
        return jnp.vstack([params.intercept.ravel(), coef]) if self.fit_intercept else coef

    def unstack(self, x: Array, shape: tuple[int, ...]) -> LinearParams:
        x = x.reshape(len(x), *shape)
        if self.fit_intercept:
            return LinearParams(x[1:], x[0])
        return LinearParams(x, jnp.zeros(shape, x.dtype))

    def checked(self, params: Any, data: Dataset) -> LinearParams:
        hint = missing_class_hint(jnp.shape(getattr(params, "intercept", 0)), data)
        require_params(params, data.X.shape[1], self.score_shape(data), hint)
        return params


class LinearRegression(Linear):
    r"""Least squares: ridge regression with `l2`, the lasso with `l1`, the elastic net with both.

    It is `Linear(losses.Squared())`. With weights w, coefficients β and intercept b, it minimises

    $$
    \frac{\sum_i w_i (x_i^T \beta + b - y_i)^2}{2 \sum_i w_i}
    + \frac{l_2}{2} \sum_j \beta_j^2 + l_1 \sum_j |\beta_j|
    $$

    `sl.fit` gives a `LinearParams` in `params`: `coef`, (d,), and `intercept`, (). For an (n, K) y
    they are (d, K) and (K,).

    Args:
        l2: the ridge penalty: one number, or one for each feature, or (1, K) or (d, K) for K
            outputs. The intercept is never penalised. It is `alpha / n` for scikit-learn's `Ridge`.
        l1: the lasso penalty: one number, one for each feature, or None. It sets some coefficients
            to exactly zero.
        fit_intercept: if False, the intercept is zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`, which `l1` needs.
        penalty: further penalties or bounds. See `Linear`, also for `l2` and `l1` by term or by
            "evidence".

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2]], [1, 3, 5]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> print(f"{result.params.intercept:.2f} + {result.params.coef[0]:.2f} x")
        1.00 + 2.00 x
        >>> print(f"{sl.fit(sl.LinearRegression(l2=2.0), X, y).params.coef[0]:.2f}")
        0.50
        >>> bool(sl.fit(sl.LinearRegression(l1=2.0), X, y).params.coef[0] == 0)
        True

    References:
        Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems",
        *Technometrics*.

        Tibshirani (1996), "Regression shrinkage and selection via the lasso", *Journal of the Royal
        Statistical Society, Series B*.

        Zou and Hastie (2005), "Regularization and variable selection via the elastic net", *Journal
        of the Royal Statistical Society, Series B*.
    """

    loss: Loss = field(default=Squared(), init=False, repr=False)


class LogisticRegression(Linear):
    r"""Two classes, whose log odds are linear in X.

    It is `Linear(losses.Logistic())`: maximum likelihood, with no penalty by default, for

    $$
    P(\text{later class} \mid x) = \frac{1}{1 + \exp(-(x^T \beta + b))}
    $$

    where the later class is the second of the sorted labels. If a plane separates the classes there
    is no maximum, and the status is `SEPARATED`: add a penalty, or use `FirthRegression`. For more
    classes, use `SoftmaxRegression`.

    `sl.fit` gives a `LinearParams` in `params`: β as `coef`, (d,), and b as `intercept`, ().

    Args:
        l2: adds `l2 / 2 * |coef|^2` to the mean loss: one number, or one for each feature. For
            scikit-learn's `C`, take `1 / (C * n)`. The intercept is never penalised.
        l1: adds `l1 * |coef|_1`, likewise, or None. It sets some coefficients to exactly zero.
        fit_intercept: if False, the intercept is zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`, which `l1` needs.
        penalty: further penalties or bounds. See `Linear`, also for `l2` and `l1` by term or by
            "evidence".

    Examples:
        The odds of "yes" are 1/2 at 0 and 2 at 1, so the odds ratio is 4.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> print(f"{np.exp(result.params.intercept):.2f} {np.exp(result.params.coef[0]):.2f}")
        0.50 4.00

    References:
        Cox (1958), "The regression analysis of binary sequences", *Journal of the Royal Statistical
        Society, Series B*.
    """

    loss: Loss = field(default=Logistic(), init=False, repr=False)


class ProbitRegression(Linear):
    r"""Two classes, with a probability that is the normal distribution function of a linear score.

    It is `Linear(losses.Probit())`: maximum likelihood, with no penalty by default, for

    $$
    P(\text{later class} \mid x) = \Phi(x^T \beta + b)
    $$

    where the later class is the second of the sorted labels.

    `sl.fit` gives a `LinearParams` in `params`: β as `coef`, (d,), and b as `intercept`, ().

    Args:
        l2: adds `l2 / 2 * |coef|^2` to the mean loss: one number, or one for each feature. The
            intercept is never penalised.
        l1: adds `l1 * |coef|_1`, likewise, or None. It sets some coefficients to exactly zero.
        fit_intercept: if False, the intercept is zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`, which `l1` needs.
        penalty: further penalties or bounds. See `Linear`, also for `l2` and `l1` by term or by
            "evidence".

    Examples:
        The shares of "yes" are 1/3 and 2/3, whose normal quantiles are -0.43 and 0.43.

        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.ProbitRegression(), X, y)
        >>> print(f"{result.params.intercept:.2f} + {result.params.coef[0]:.2f} x")
        -0.43 + 0.86 x

    References:
        Bliss (1934), "The method of probits", *Science*.
    """

    loss: Loss = field(default=Probit(), init=False, repr=False)


class SoftmaxRegression(Linear):
    r"""Multinomial logistic regression: K classes, with probabilities `softmax(scores)`.

    It is `Linear(losses.Softmax())`: maximum likelihood, with no penalty by default, for

    $$
    P(k \mid x) = \frac{\exp(x^T \beta_k + b_k)}{\sum_j \exp(x^T \beta_j + b_j)}
    $$

    y is (n,) labels, or (n, K) rows of probabilities.

    `sl.fit` gives a `LinearParams` in `params`: `coef`, (d, K), and `intercept`, (K,), in the order
    of `result.classes`. No class is a reference: without `l1`, they sum to zero over the classes,
    except on a column so large that rounding would then lose the odds between two of them.

    Args:
        l2: adds `l2 / 2 * |coef|^2` to the mean loss: one number, or one for each feature. The
            intercepts are never penalised.
        l1: adds `l1 * |coef|_1`, likewise, or None. It sets some coefficients to exactly zero.
        fit_intercept: if False, the intercepts are zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`, which `l1` needs.
        penalty: further penalties or bounds. See `Linear`, also for `l2` and `l1` by term or by
            "evidence".

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["a", "a", "b", "c", "a", "b", "c", "c"]
        >>> result = sl.fit(sl.SoftmaxRegression(), X, y)
        >>> print(np.array(sl.predict_proba(result, [[0], [1]])).round(2))
        [[0.5  0.25 0.25]
         [0.25 0.25 0.5 ]]
    """

    loss: Loss = field(default=Softmax(), init=False, repr=False)


def _fitting() -> Any:
    """A program that is kept on disk is not traced, so it need not wait for the solvers."""
    return importlib.import_module("jaxsl.models.linear_fitting")


def _exact_scores(is_shift_invariant: bool, X: Tiled, anchor: Anchor, coef: Array) -> Array:
    largest = epsilon(coef) ** -0.5

    def scores_of(X: Tiled, anchor: Any, coef: Array) -> Array:
        scores = X.scores_from(anchor.row, coef + anchor.remainder)
        scores += (anchor.above_level + anchor.level)[None]
        if not is_shift_invariant:
            return scores
        # Rounding must keep the differences between huge scores, which are all that counts.
        top = scores.max(axis=1, keepdims=True)
        return scores - jnp.where(top > largest, top, 0)

    return in_float64(scores_of, X, anchor, coef, dtype=coef.dtype)


def require_params(
    params: Any, n_features: int, shape: tuple[int, ...] | None = None, hint: str = ""
) -> None:
    if not isinstance(params, LinearParams):
        raise TypeError(
            f"A linear model's parameters are LinearParams(coef, intercept), not "
            f"{type(params).__name__}."
        )
    given = jnp.shape(params.coef), jnp.shape(params.intercept)
    shape = given[0][1:2] if shape is None else shape
    if given != ((n_features, *shape), shape):
        raise ValueError(
            f"coef and intercept must have shapes {(n_features, *shape)} and {shape} for this "
            f"data, but they have {given[0]} and {given[1]}.{hint}"
        )
