"""Batches of fits: of any arguments, and along a path."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.api.fitting import fit
from jaxsl.api.named import read_call
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.modules import wrapped
from jaxsl.core.padding import padded
from jaxsl.inputs.batches import read_batch
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.labels import encode_labels, require_order
from jaxsl.inputs.shares import level_shares
from jaxsl.inputs.vectors import declared_order
from jaxsl.runtime.batching import any_entry, select
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.settings import (
    Stack,
    is_l1_path,
    most_penalised,
    read_candidates,
    read_grid,
    with_settings,
)
from jaxsl.selection.shared_data import SharedData, needs_fallback, warn_of_failures


def fit_many(
    model: Any,
    X: Any,
    y: Any,
    *,
    in_axes: Mapping[str, int | None] | tuple[int | None, ...],
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    init: Any = None,
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> Fit:
    """Fit a batch of models or data sets, as `jax.vmap(fit)` does, within a budget of memory.

    The fits run in chunks, with a progress bar. One that fails is named in a warning, and shows in
    `info.status`.

    Args:
        model: A model, or a batch of them. A batch is a list, or one model whose hyperparameters
            are arrays, and whose plain numbers are shared.
        X: The inputs, or a batch of them. A batch of data frames is a list, and all are encoded as
            the first is.
        y: The responses or labels, or a batch of them.
        in_axes: The batch axis of each argument that has one, by name, as in
            `{"sample_weight": 0}`; or a tuple for `(model, X, y)`.
        sample_weight: A weight for each row, or a batch of such weights.
        offset: What is added to each row's score, or a batch of offsets.
        classes: All the labels, which the whole batch shares.
        init: The parameters or the `Fit` to start from, or a batch of them.
        key: A random key for a model that needs one, or a batch of keys.
        memory: About how many bytes of scratch a chunk of fits may take.

    Returns:
        One `Fit` whose arrays have the batch as their first axis.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, ys = [[0], [1], [2], [3]], np.array([[0, 1, 2, 3], [0, 2, 4, 6]])
        >>> results = sl.selection.fit_many(sl.LinearRegression(), X, ys, in_axes={"y": 0})
        >>> print(np.array(results.params.coef).round(2))
        [[1.]
         [2.]]
    """
    arguments = {"model": model, "X": X, "y": y, "sample_weight": sample_weight, "offset": offset}
    arguments |= {"init": wrapped(init.params if isinstance(init, Fit) else init), "key": key}
    axes = dict(zip(arguments, in_axes, strict=False)) if isinstance(in_axes, tuple) else in_axes
    if not isinstance(axes, Mapping) or not (
        axes := {n: a for n, a in axes.items() if a is not None}
    ):
        raise ValueError(
            f'in_axes must give some argument a batch axis, as {{"y": 0}} does, not {in_axes!r}.'
        )
    if absent := [name for name in axes if arguments.get(name) is None]:
        raise ValueError(f"in_axes names {absent[0]!r}, which is not one of the arguments passed.")

    stack = _stack_models(model, axes.pop("model")) if "model" in axes else Stack(model, {})
    batch, schema = read_batch(arguments, axes, stack.first)
    sizes = {len(leaf) for leaf in jax.tree.leaves((batch, stack.varying))}
    sizes |= {len(model)} if isinstance(model, list | tuple) else set()
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The batched arguments must have one number of entries, not {sorted(sizes)}."
        )
    labels = None
    has_labels = "y" in batch and stack.first.task is not Task.REGRESSION and batch["y"].ndim < 3
    if has_labels and not is_traced((y, classes)):
        # Traced labels must be numbers, so encode them all here. A missing one fails its entry.
        flat = batch["y"].ravel()
        declared = declared_order(y[0] if isinstance(y, list | tuple) else y)
        index, labels = encode_labels(
            flat, classes, stack.first.task, None, strict=False, declared=declared
        )
        if stack.first.orders_classes and classes is None:
            require_order(labels, declared)
        batch["y"] = index.reshape(batch["y"].shape)
        classes = np.arange(labels.count)

    def fit_one(_: Any, entry: tuple[Array, dict[str, Any]]) -> tuple[Fit, Array]:
        result = fit(**arguments | entry[1] | {"model": stack.entry(entry[0])}, classes=classes)
        result = result if schema is None else result.replace(_schema=schema)
        result = result if labels is None else result.replace(_labels=labels)
        return result, needs_fallback(result)

    traced = [leaf for leaf in jax.tree.leaves(arguments) if is_traced(leaf)]
    entries = np.arange(sizes.pop()), batch
    # Shapes alone do not tell how many classes there are.
    is_outlined = stack.first.task is not Task.MULTICLASS or classes is not None
    whole = (arguments | batch | {"model": stack}, classes) if is_outlined else None
    results = map_fits(memory, jax.vmap(fit_one, (None, 0)), traced, entries, work=whole)
    warn_of_failures(results.info)
    return results


def path(
    model: Model,
    X: Any,
    y: Any,
    *,
    grid: Any,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
) -> Fit:
    """Fit a model at each value along `grid`, starting each fit from the one before.

    Penalties are best given from the largest down, except `l1`, whose values are solved together in
    any order.

    Args:
        model: The model whose hyperparameters the grid replaces.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        grid: The values for each hyperparameter, by its path in the model, such as
            `{"l1": penalties}`. Several names move together, so each needs as many values.
            Or it is a list, with a dict of settings for each step.
        sample_weight: `(n,)` weights, which count as repeats of a row.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        key: A random key, for a model that needs one.

    Returns:
        One `Fit` whose arrays have a first axis for the values, in the order given.

    Examples:
        The slope here is `2 / (1 + l2)`.

        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> results = sl.selection.path(sl.LinearRegression(), X, y, grid={"l2": [3.0, 1.0, 0.0]})
        >>> print(np.array(results.params.coef[:, 0]).round(2))
        [0.5 1.  2. ]
    """
    steps = (
        read_candidates(model, grid) if isinstance(grid, list | tuple) else _steps(read_grid(grid))
    )
    models = [with_settings(model, settings) for settings in steps]
    call = read_call(most_penalised(models), X, y, sample_weight, offset, missing)
    models = list(map(call.wrapped, models))
    _, shared = SharedData.prepare(most_penalised(models), *call.rows, classes, key)
    stack = Stack.of(checked(models, shared.data.X.dtype))
    program = _at_once if is_l1_path(stack) else _follow
    results = fallbacks_on_demand(program, shared.anonymous(), stack, np.arange(len(models)))
    shares = level_shares(shared.data, shared.schema)
    shares = None if shares is None else jnp.broadcast_to(shares, (len(models), len(shares)))
    results = call.told(results).replace(_schema=shared.schema, _shares=shares)
    if shared.labels and shared.labels.numbers is None:
        results = results.replace(_labels=shared.labels)
    warn_of_failures(results.info)
    return results


def _steps(lists: dict[str, list[Any]]) -> list[dict[str, Any]]:
    if len({len(values) for values in lists.values()}) > 1:
        raise ValueError(
            "The names of a path move together, so each needs the same number of values."
        )
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _stack_models(model: Any, axis: int) -> Stack:
    if isinstance(model, list | tuple):
        return Stack.of(checked(list(model), np.dtype(jnp.result_type(float))))
    leaves = enumerate(jax.tree.leaves(model))
    return Stack(model, {i: jnp.moveaxis(leaf, axis, 0) for i, leaf in leaves if np.ndim(leaf)})


@padded(cost=lambda shared, models, steps: len(steps))
@compiled
def _at_once(shared: SharedData, models: Stack, steps: Array) -> tuple[Fit, Array]:
    """The solver orders a batch of L1 penalties itself, and shares their work."""
    results = jax.vmap(lambda index: shared.fit(models.entry(index)))(steps)
    return results, any_entry(jax.vmap(needs_fallback)(results).any())


@padded(cost=lambda shared, models, steps: len(steps))
@compiled
def _follow(shared: SharedData, models: Stack, steps: Array) -> tuple[Fit, Array]:
    def step(start: Any, index: Array) -> tuple[Any, tuple[Fit, Array]]:
        result = shared.fit(models.entry(index), init=start)
        return select(result.info.converged, result._wrapped_params, start), (
            result,
            needs_fallback(result),
        )

    first = models.first.for_y(shared.data.y).init_params(shared.data, shared.key)
    results, is_wanted = lax.scan(step, first, steps)[1]
    return results, any_entry(is_wanted.any())
