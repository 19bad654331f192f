"""Forcing `Auto` to take one route, and seeing which route a fit took."""

import jax
import jax.numpy as jnp

import jaxsl as sl
from jaxsl.core.pytree import static
from jaxsl.inputs.training import prepare_inputs
from jaxsl.solvers.auto import Plan, choose_method


class Forced(sl.solvers.Auto):
    """`Auto`, with the choice made for it. Without a fallback, the answer is the first method's."""

    route: Plan = static()

    def plan(self, problem):
        return self.route


def forced(first, fallback=None, **options):
    return Forced(Plan(first, fallback), **options)


def chosen_for(model, X, y, *, is_eager=False, classes=None):
    """The plan that `Auto` has for data of these shapes."""
    plans = []

    def choose(X, y):
        prepared = prepare_inputs(model, X, y, classes=classes)
        plans.append(choose_method(prepared.model.problem(prepared.data), is_eager=is_eager))
        return jnp.zeros(())

    jax.eval_shape(choose, X, y)
    return plans[0]
