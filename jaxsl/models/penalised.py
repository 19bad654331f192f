"""Fitting a linear model that has a `penalty=`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Solution
from jaxsl.core.status import Status, first_status
from jaxsl.losses.unknowns import require_known
from jaxsl.models.linear import Linear
from jaxsl.penalties.base import FunctionPenalty, Penalty
from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.closures import hoisted_for_float64_too
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.dispatch import feasible_start
from jaxsl.solvers.newton.multipliers import minimise_penalised


def fit_penalised(model: Linear, data: Dataset, init: Any) -> Solution:
    require_known(model.loss, "A fit with penalty=")
    if not model.loss.smooth:
        raise TypeError(
            f"penalty= needs a smooth loss, and {type(model.loss).__name__} has kinks; use l2, or "
            "a loss such as Huber or SquaredHinge."
        )
    solver: Any = model.solver or Auto()
    if type(solver) is not Auto or solver.history:
        raise TypeError("penalty= needs the default solver, without a history.")
    coef = jax.ShapeDtypeStruct((data.X.shape[1], *model.score_shape(data)), data.X.dtype)
    penalties = tuple(_hoisted(penalty, coef) for penalty in model.penalties_for(data))
    is_feasible = jnp.array([penalty.is_feasible() for penalty in penalties]).all()
    if model.l1 is not None:
        penalties += (Lasso(model.features(data).spread("l1", model.l1)),)
    plain = model.replace(penalty=None, l1=None)
    problem = plain.problem(data.replace(valid=data.valid & is_feasible))
    start = feasible_start(*lax.stop_gradient((problem, plain.start(problem, data, init))))
    x, info = minimise_penalised(solver, problem, penalties, start)
    status = first_status((~is_feasible, Status.INVALID_INPUT), otherwise=info.status)
    return plain.solution(problem, data, x, info.replace(status=status))


def _hoisted(penalty: Penalty, coef: Any) -> Penalty:
    if (shape := jax.eval_shape(penalty.value, coef).shape) != ():
        raise ValueError(f"A penalty must give one number, not shape {shape}.")
    if isinstance(penalty, FunctionPenalty):
        return FunctionPenalty(hoisted_for_float64_too(penalty.function, coef))
    return penalty
