"""Linear models, alone or in wrappers, whose X is a kernel matrix."""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, Solution
from jaxsl.losses.unknowns import unknowns
from jaxsl.models.linear import Linear, LinearParams
from jaxsl.models.members import map_members
from jaxsl.models.reduction import Reduction
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.kernel.methods import solve_kernel
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.whitened import LEAST_FEATURES, RefinedCholesky


class DualLinear(Linear):
    """Fitted to a kernel matrix K, with the penalty `l2 / 2 * coef @ K @ coef`."""

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        dtype = data.X.dtype
        nothing = Columns(jnp.zeros((len(data.y), 1), dtype), jnp.zeros(1, dtype))
        constant = self.problem(data.replace(X=nothing))
        problem = KernelProblem(data.X.values, constant, jnp.asarray(self.l2))
        x, info = solve_kernel(cast(Auto, self.solver or Auto()), problem)
        if constant.centring is not None:
            x = x.at[0].add(constant.centring.response)
        x = x.reshape(len(x), *constant.rows.score_shape)
        return Solution(LinearParams(x[1:], x[0]), info)


def members(model: Model) -> list[Any]:
    """The model itself, or whatever its wrappers fit."""
    if not isinstance(model, Reduction):
        return [model]
    return [member for base in model.bases for member in members(base)]


def has_dual(model: Model) -> bool:
    """Whether every member is a loss and a ridge, and asks only for their minimum."""

    def is_plain(member: Any) -> bool:
        if type(member).fit is not Linear.fit or unknowns(member.loss) or member.loss.score_names:
            return False
        solver = member.solver or Auto()
        return isinstance(solver, Auto) and not solver.history

    return all(map(is_plain, members(model)))


def in_dual(model: Model) -> Model:
    def dual(member: Linear) -> Linear:
        options: Any = {name: getattr(member, name) for name in ("l2", "fit_intercept", "solver")}
        return DualLinear(member.loss, **options)

    return _with_members(model, dual)


def is_ridge(member: Any) -> bool:
    return has_dual(member) and member.loss.is_quadratic and member.solver is None


def on_whitened(model: Model, n_features: int) -> Model:
    """With the solvers that suit so many whitened features."""

    def suited(member: Linear) -> Linear:
        return member.replace(solver=RefinedCholesky()) if is_ridge(member) else member

    return _with_members(model, suited) if n_features >= LEAST_FEATURES else model


def without_penalty(model: Model) -> Model:
    return _with_members(model, lambda member: member.replace(l2=jnp.zeros_like(member.l2)))


def kernel_penalty(model: Any, params: Any, gram: Array) -> Array:
    """The sum of the members' `l2 / 2 * coef @ gram @ coef`."""
    if not isinstance(model, Reduction):
        return model.l2 * jnp.sum(params.coef * (gram @ params.coef)) / 2

    def of_member(base: Model, _: None, params: Any) -> Array:
        return kernel_penalty(base, params, gram)

    return jnp.asarray(map_members(of_member, model.base, None, params.members)).sum()


def with_coefficients(params: Any, change: Callable[[Array], Array]) -> Any:
    """`change` takes and gives one (features, n) matrix, which holds the `coef` of many members."""

    def changed(node: Any, n_stacked: int) -> Any:
        if isinstance(node, LinearParams):
            columns = jnp.moveaxis(node.coef, n_stacked, 0)
            matrix = change(columns.reshape(len(columns), -1))
            columns = matrix.reshape(len(matrix), *columns.shape[1:])
            return node.replace(coef=jnp.moveaxis(columns, 0, n_stacked))
        if isinstance(node.members, tuple):
            return node.replace(members=tuple(changed(own, n_stacked) for own in node.members))
        return node.replace(members=changed(node.members, n_stacked + 1))

    return changed(params, 0)


def _with_members(model: Any, change: Callable[[Any], Model]) -> Model:
    if not isinstance(model, Reduction):
        return change(model)
    bases = tuple(_with_members(base, change) for base in model.bases)
    return model.replace(base=bases if isinstance(model.base, tuple) else bases[0])
