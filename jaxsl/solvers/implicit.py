"""The derivative of a minimiser, from the condition that the gradient stays zero."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsl.core.status import Info
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import full_precision, where
from jaxsl.runtime.zeros import undefined


class Smooth(Protocol):
    """A pytree whose leaves are everything that the objective depends on.

    One that has `conditions(x)` keeps those at zero in place of the gradient, and its
    `solve_hessian` solves with their Jacobian.
    """

    @property
    def objective(self) -> Callable[[Array], Array]: ...

    def solve_hessian(self, x: Array, vector: Array) -> Array: ...


T = TypeVar("T")
Problem = TypeVar("Problem", bound=Smooth)


def solve_differentiably(
    solve: Callable[[Any, Problem, Any], tuple[Array, Info]],
    solver: Any,
    problem: Problem,
    init: Any,
) -> tuple[Array, Info]:
    """Run `solve`, so that derivatives pass through its answer and not through its steps.

    Where it did not converge no rule is right, and the derivatives are NaN.
    """
    x, info = solve(*lax.stop_gradient((solver, problem, init)))
    return differentiable_at(problem, x, info, (solver, init))


def differentiable_at(problem: Smooth, x: Array, info: Info, path: Any = ()) -> tuple[Array, Info]:
    """A solver's answer, with the derivatives that keep it stationary.

    `path` is whatever changes the steps and not the minimum.
    """
    x, value = _at_minimum(problem, x, info.objective, info.converged, path)
    return x, info.replace(objective=value)


@jax.custom_jvp
def _at_minimum(problem: Smooth, x: Array, value: Array, converged: Array, path: Any) -> Any:
    return x, value


@full_precision
def _at_minimum_jvp(primals: Any, tangents: Any) -> Any:
    problem, _, _, converged, _ = primals
    # Going through the rule again is what makes higher derivatives right.
    answer = _at_minimum(*primals)
    x = where(converged | jnp.isfinite(answer[0]).all(), answer[0], 0)
    leaves, structure = jax.tree.flatten(problem)
    changes = {
        index: change
        for index, change in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(change, SymbolicZero)
    }

    def value_and_gradient(moving: dict[int, Array]) -> tuple[Array, Array]:
        moved = jax.tree.unflatten(structure, [moving.get(*item) for item in enumerate(leaves)])
        if hasattr(moved, "conditions"):
            return moved.objective(x), moved.conditions(x)
        return jax.value_and_grad(moved.objective)(x)

    moving = {index: leaves[index] for index in changes}
    _, (d_value, d_gradient) = jax.jvp(value_and_gradient, (moving,), (changes,))
    with with_fallbacks():
        d_x = -problem.solve_hessian(x, where(converged, d_gradient, 0))
    # A failed fit has NaN for its derivatives, unless they are not asked for, as behind a `where`.
    moved = [t for t in jax.tree.leaves(tangents[4]) if not isinstance(t, SymbolicZero)]
    causes = (
        d_gradient,
        d_value,
        *(t.astype(x.dtype) for t in moved if t.dtype != jax.dtypes.float0),
    )
    cause = sum(jnp.sum(undefined(~converged, part)) for part in causes)
    return answer, jax.tree.map(
        lambda d: where(converged, d, 0) + undefined(~converged, jnp.broadcast_to(cause, d.shape)),
        (d_x, d_value),
    )


_at_minimum.defjvp(_at_minimum_jvp, symbolic_zeros=True)


def without_derivatives(inputs: T, reason: str) -> T:
    """`inputs`, but differentiating in any of them raises: for a fit that has no implicit rule."""

    @jax.custom_jvp
    def guarded(inputs: T) -> T:
        return inputs

    @guarded.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(
            f"This fit cannot be differentiated: {reason}. Use a smooth loss, such as Huber, "
            "SquaredHinge or Logistic, or put jax.lax.stop_gradient on the fit's arguments."
        )

    return guarded(inputs)
