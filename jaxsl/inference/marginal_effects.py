"""Average marginal effects: what each of X's own columns does to the prediction."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset, replace_rows
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.padding import padded
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.effect_plan import Change, Plan, planned
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    needs_fallback,
    prepare_training_rows,
    require_one_response,
    require_own_rows,
)
from jaxsl.inference.linearised import Chart
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.scenarios import groups_of, read_settings, values_of, with_columns_set
from jaxsl.inference.view import view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.linalg.coded import CodedColumns
from jaxsl.models.linear import Linear
from jaxsl.models.view import View
from jaxsl.reports.fits import class_names
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.placement import on_device
from jaxsl.runtime.precision import inner
from jaxsl.runtime.tracing import is_traced


def effects(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    by: Any = None,
    at: Any = None,
    discrete: bool = True,
    **options: Any,
) -> Estimates:
    r"""The average effect of each of X's columns on the mean, or on each class's probability.

    For a number it is the mean slope of the prediction, through any splines and interactions:

    $$
    \frac{1}{\sum_i w_i} \sum_i w_i \frac{\partial \mu(x_i)}{\partial x_{ij}}
    $$

    For a level it is the mean change from setting every row to it and not to the first, and
    likewise for a column of 0 and 1. Errors are by the delta method, with the rows held fixed.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted, which are averaged over with their weights.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        by: A column's name, or a label for each row. The effects are then averaged in each group.
        at: Values to set columns to in every row, such as `{"age": [30, 50]}`. There are effects
            for each combination.
        discrete: False gives a column of 0 and 1 its slope, as a traced X always does.
        **options: Those of `summary`, such as `sample_weight=`, `cov=` and `level=`.

    Returns:
        An `Estimates`, with `names`, and an `estimate`, `se`, `p_value` and `conf_int` for each.
            The estimates are `(names,)`, or `(names, K)` for a model of K classes. A two-class
            model's are for the later class.

    Examples:
        The probability goes from 1/4 to 3/4.

        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [0, 0, 0, 1, 0, 1, 1, 1]
        >>> table = sl.inference.effects(sl.fit(sl.LogisticRegression(), X, y), X, y)
        >>> print(f"{table.estimate[0]:.3f} +- {table.se[0]:.3f}")
        0.500 +- 0.306
    """

    def for_one(result: Fit) -> Estimates:
        training = prepare_training_rows(result, X, y, **options)
        data = training[1]
        require_one_response("effects", data)
        terms, plan = planned(result, data, discrete)
        if by is None and not settings:
            return _estimated(result, training, plan, [None], terms, title, labels)
        groups = groups_of(result, X, data, by)
        places = {
            ", ".join(filter(None, [group, setting])): rows.replace(weight=weight)
            for setting, rows in with_columns_set(result, X, data, settings)
            for group, weight in groups
        }
        names = tuple(f"{term} | {place}" for place in places for term in terms)
        return _estimated(result, training, plan, places.values(), names, title, labels)

    require_fit(result)
    settings = read_settings(result, at)
    labels = class_names(result._labels)
    title = f"Average effects on {_outcome(result)}"
    return result.map(for_one)


def means(
    result: Fit, X: Any, y: Any = None, *, by: Any = None, at: Any = None, **options: Any
) -> Estimates:
    r"""The average prediction if every row had each level: adjusted means, or predictive margins.

    $$
    \frac{1}{\sum_i w_i} \sum_i w_i \, \mu(x_i \text{ with that level})
    $$

    The other columns keep their values, so the levels are compared on the same rows, and their
    differences are `effects`. Errors are by the delta method, with the rows held fixed.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted, which are averaged over with their weights.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        by: A column's name or a list of them, to set to each of its values. None gives one mean.
        at: Values to set other columns to, such as `{"age": [30, 50]}`.
        **options: Those of `summary`, such as `sample_weight=`, `cov=` and `level=`.

    Returns:
        An `Estimates`, with an entry for each combination, shaped as those of `effects` are.

    Examples:
        >>> import jaxsl as sl, numpy as np, pandas as pd
        >>> frame = pd.DataFrame({"diet": list("aabbcc"), "gain": [1, 2, 4, 5, 2, 4]})
        >>> result = sl.fit(sl.LinearRegression(), frame, "gain ~ diet")
        >>> found = sl.inference.means(result, frame, by="diet")
        >>> found.names, np.array(found.estimate).round(1).tolist()
        (('diet=a', 'diet=b', 'diet=c'), [1.5, 4.5, 3.0])

    References:
        Graubard and Korn (1999), "Predictive margins with survey data", *Biometrics*.
    """

    def for_one(result: Fit) -> Estimates:
        training = prepare_training_rows(result, X, y, **options)
        data = training[1]
        require_one_response("means", data)
        every = {name: values_of(result, X, data, name) for name in columns}
        names, places = zip(*with_columns_set(result, X, data, every | settings), strict=True)
        return _estimated(
            result, training, None, places, names if any(names) else ("mean",), title, labels
        )

    require_fit(result)
    columns = [] if by is None else [by] if isinstance(by, str) else list(by)
    settings = read_settings(result, at)
    labels = class_names(result._labels)
    title = f"Average predictions of {_outcome(result)}"
    return result.map(for_one)


def _outcome(result: Fit) -> str:
    if (labels := class_names(result._labels)) is None:
        return "the mean"
    if result.model.task is not Task.BINARY:
        return "each class's probability"
    return (
        f"the probability of {'the later class' if is_traced(result._labels) else repr(labels[1])}"
    )


def _estimated(
    result: Fit, training: Any, plan: Plan | None, places: Any, names: Any, title: str, labels: Any
) -> Estimates:
    """One table for all the `places`, which are rows to average over. With no plan, of means."""
    _, data, method = training
    found = [fallbacks_on_demand(_effects, *training, plan, rows) for rows in places]
    parts = [each[0] for each in found]
    _, df, status = found[0]
    require_own_rows(result, status)
    join = jnp.concatenate if is_traced(parts) else np.concatenate
    estimate, se, test_se = on_device(jax.tree.map(lambda *each: join(each), *parts))
    level = jax.device_put(method.level)
    classes = labels if result.model.task is Task.MULTICLASS else None
    text = describe_method(result, data, method)
    return Estimates(estimate, se, df, level, status, names, classes, title, text, test_se)


@padded()
@compiled
def _effects(
    result: Fit, data: Dataset, method: Method, plan: Plan | None, over: Dataset | None
) -> tuple[Any, Array]:
    whole = view_of(result, data)
    view = without_factors(whole, method)
    distribution = sandwich_of(view, method).distribution
    chart = Chart.of(whole)
    shape = ((len(plan.order) if plan else 1) * (data.n_classes or 1), whole.x.size)
    remedy = "use delta for the few that you need"
    check_memory("The effects would have {} derivatives", shape, whole.x.dtype, remedy, copies=4)

    data = over or data
    weights = data.normalised_weights
    is_deleted = weights == 0
    X = data.X
    offset = data.offset
    if data.weight is not None:
        values, offset = jax.tree.map(
            lambda a: replace_rows(is_deleted, a, weights), (X.values, offset)
        )
        X = X.replace(values=values)

    def average(fit: Fit, X: Columns) -> Array:
        return jnp.sum(weights[:, None] * _response(fit.model, fit._scores(X, offset)), axis=0)

    def slope(fit: Fit, column: Array) -> Array:
        unit = jax.nn.one_hot(column, X.numbers().shape[1], dtype=X.dtype)

        def shifted(step: Array) -> Array:
            return average(fit, _with_numbers(X, X.numbers().values + step * unit[None]))

        return jax.jacfwd(shifted)(jnp.zeros((), X.dtype))

    def difference(fit: Fit, change: Change) -> Array:
        before, after = (fit._scores(_changed(X, change, is_on), offset) for is_on in (False, True))
        rises = _response(fit.model, after) - _response(fit.model, before)
        return jnp.sum(weights[:, None] * rises, axis=0)

    def with_gradients(effect: Callable[[Fit, Any], Array], items: Any) -> Any:
        def of_one(item: Any) -> Any:
            def after(dx: Array, du: Array) -> tuple[Array, Array]:
                value = effect(chart.moved(result, dx, du), item)
                return value, value

            gradients, value = jax.jacrev(after, (0, 1), has_aux=True)(*chart.origin)
            return value, *gradients

        return lax.map(of_one, items)

    parts = []
    is_plain = isinstance(result.model, Linear) and not whole.problem.rows.score_shape and not over
    if plan is None:
        parts.append(with_gradients(lambda fit, _: average(fit, X), np.zeros(1, np.int32)))
    elif len(plan.slopes) and is_plain:
        parts.append(_linear_slopes(result.model, whole, _columns_of(X, plan.slopes)))
    elif len(plan.slopes):
        parts.append(with_gradients(slope, plan.slopes))
    if plan and len(plan.changes.on):
        parts.append(with_gradients(difference, plan.changes))
    order = plan.order if plan else slice(None)
    estimate, *gradients = jax.tree.map(lambda *each: jnp.concatenate(each)[order], *parts)
    flat = [gradient.reshape(estimate.size, *gradient.shape[2:]) for gradient in gradients]
    se = distribution.standard_errors(chart.loadings(distribution, *flat)).reshape(estimate.shape)
    is_biased = distribution.is_biased(flat[0]).reshape(estimate.shape)
    figures = estimate, se, jnp.where(is_biased, jnp.nan, se)
    if result.model.task is not Task.MULTICLASS:
        figures = jax.tree.map(lambda figure: figure[:, 0], figures)
    return (figures, distribution.df, view.status), needs_fallback(view, se)


def _linear_slopes(model: Any, view: View, columns: Array) -> tuple[Array, Array, Array]:
    """With the mean `g(score)`, all the slopes are `mean(g') * coef`, from one pass."""
    problem = view.problem

    def respond(score: Array) -> Array:
        return _response(model, score[None])[0, 0]

    first, second = jax.vmap(jax.value_and_grad(jax.grad(respond)))(view.usable_rows()[0][:, 0])
    steepness = inner(problem.weights, first)
    gradient = problem.design.total(
        lambda block, w, own: block.rmatvec((w * own)[:, None]), problem.weights, second
    )
    places = columns + int(model.fit_intercept)
    coef = view.x[places]
    by_x = coef * gradient.T + steepness * jax.nn.one_hot(places, len(view.x), dtype=coef.dtype)
    return (
        steepness * coef,
        by_x[:, None, :, None],
        jnp.zeros((len(coef), 1, view.n_own), coef.dtype),
    )


def _response(model: Model, scores: Array) -> Array:
    """(n, 1), or (n, K) for K classes."""
    if model.task is Task.REGRESSION:
        return model.mean(scores)[:, None]
    return model.probabilities(scores)[:, int(model.task is Task.BINARY) :]


def _columns_of(X: Columns, numeric: Array) -> Array:
    return jnp.asarray(X.values.filled_columns)[numeric] if isinstance(X, CodedColumns) else numeric


def _with_numbers(X: Columns, values: Array) -> Columns:
    return X.replace(
        values=X.values.replace(filled=values) if isinstance(X, CodedColumns) else values
    )


def _changed(X: Columns, change: Change, is_on: bool) -> Columns:
    numbers = X.numbers()
    places = jnp.arange(numbers.shape[1], dtype=jnp.int32)
    is_set = (places >= change.first) & (places < change.first + change.count)
    row = (places == (change.on if is_on else change.off)).astype(X.dtype) - numbers.origin
    X = _with_numbers(X, jnp.where(is_set[None], row[None], numbers.values))
    if not isinstance(X, CodedColumns):
        return X
    factors = tuple(
        factor.replace(
            codes=jnp.where(
                change.factor == place, change.code if is_on else change.off, factor.codes
            )
        )
        for place, factor in enumerate(X.values.factors)
    )
    return X.replace(values=X.values.replace(factors=factors))
