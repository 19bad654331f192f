"""Stochastic gradients: an optax optimiser on shuffled minibatches, for a number of epochs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Dataset, add_offset, replace_rows
from jaxsl.core.model import Solution
from jaxsl.core.modules import trained, unwrapped, with_trained
from jaxsl.core.status import History, Info, Status, first_status
from jaxsl.losses.base import row_loss
from jaxsl.solvers.optax import in_precision_of

# The key also makes the first parameters, so the shuffles take a branch of it.
_SHUFFLES = 2**31 - 1


def fit_in_epochs(model: Any, start: Any, data: Dataset, key: Array | None) -> Solution:
    """For a model that has a `loss` and a `penalty`. Derivatives pass through the steps taken."""
    solver = model.solver
    n_rows = len(data.y)
    size = min(solver.batch_size or n_rows, n_rows)
    n_batches = -(-n_rows // size)
    if n_batches > 1 and key is None:
        raise ValueError("Minibatches are drawn at random, so pass key=jax.random.key(0).")
    data = _without_deleted_rows(data)
    # A batch's objective is then the whole one's on average, whatever weight the batch happens on.
    shares = data.normalised_weights * n_batches
    is_real = (jnp.arange(n_batches * size, dtype=jnp.int32) < n_rows).reshape(n_batches, size)
    in_order = jnp.arange(n_rows, dtype=jnp.int32)
    optimiser = solver.optimiser()

    def batches(order: Array) -> tuple[Array, Array]:
        return jnp.resize(order, (n_batches, size)), is_real

    def batch_objective(numbers: Any, batch: tuple[Array, Array]) -> Array:
        rows, counts = batch
        params = unwrapped(with_trained(start, numbers))
        part = data if n_batches == 1 else data.take(rows)
        scores = add_offset(model.apply(params, part.X), part.offset)
        losses = jax.vmap(row_loss, (None, 0, 0))(model.loss, scores, model.target(part))
        return jnp.where(counts, shares[rows], 0) @ losses + model.penalty_at(params, data)

    def objective(numbers: Any) -> Array:
        return lax.map(lambda batch: batch_objective(numbers, batch), batches(in_order)).mean()

    def step(state: tuple[Any, Any], batch: tuple[Array, Array]) -> tuple[Any, None]:
        numbers, memory = state
        value, gradient = jax.value_and_grad(batch_objective)(numbers, batch)
        extras = {"value": value, "grad": gradient, "value_fn": lambda n: batch_objective(n, batch)}
        with in_precision_of(value):
            update, memory = optimiser.update(gradient, memory, numbers, **extras)
        return (jax.tree.map(jnp.add, numbers, update), memory), None

    def epoch(state: tuple[Any, Any], number: Array) -> tuple[Any, History | None]:
        record = History(state[0], objective(state[0])) if solver.history else None
        order = in_order
        if key is not None and n_batches > 1:
            own = jax.random.fold_in(jax.random.fold_in(key, _SHUFFLES), number)
            order = jax.random.permutation(own, in_order)
        return lax.scan(step, state, batches(order))[0], record

    with in_precision_of(shares):
        first = trained(start), optimiser.init(trained(start))
    (numbers, _), history = lax.scan(epoch, first, jnp.arange(solver.epochs, dtype=jnp.int32))
    value = objective(numbers)
    last = History(numbers, value)
    history = history and jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), history, last)
    # Minibatches leave some noise, so only a doubling shows that the steps were too long.
    begun = objective(trained(start))
    causes = (
        (~jnp.isfinite(value), Status.NONFINITE),
        (value - begun > jnp.abs(begun), Status.MAX_ITER),
    )
    status = first_status(*causes, otherwise=Status.UNCHECKED)
    n_steps = jnp.int32(solver.epochs * n_batches)
    info = Info(status, n_steps, value, jnp.full_like(value, jnp.inf), history)
    return Solution(with_trained(start, numbers), info)


def _without_deleted_rows(data: Dataset) -> Dataset:
    """With a live row's y and offset in their place, so that no step need look for NaN."""
    if (weight := data.weight) is None:
        return data
    y, offset = jax.tree.map(lambda a: replace_rows(weight == 0, a, weight), (data.y, data.offset))
    X = data.mask_deleted_rows()
    if isinstance(X.values, Array):
        X = X.replace(values=replace_rows(weight == 0, X.values, weight))
    return data.replace(X=X, y=y, offset=offset)
