import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxsl as sl
from jaxsl.solvers import LBFGS, Auto, Backtracking, Exact, GradientDescent, Newton, Optax, Wolfe
from tests.support import assert_close, count_compilations


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def bowl(x, curvature):
    return jnp.sum(curvature * x**2) / 2


SOLVERS = {
    "auto": Auto(),
    "newton": Newton(),
    "newton, wolfe": Newton(line_search=Wolfe()),
    "lbfgs": LBFGS(),
    "lbfgs, backtracking": LBFGS(line_search=Backtracking()),
    "fixed step": GradientDescent(step_size=1e-3, max_iter=100_000),
    "backtracking": GradientDescent(),
    "exact": GradientDescent(line_search=Exact()),
    "adam": Optax(optax.adam, learning_rate=0.1),
    "optax lbfgs": Optax(optax.lbfgs, memory_size=5),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_solves_rosenbrock(dtype, name):
    x, info = sl.minimize(rosenbrock, jnp.array([-1.2, 1.0]), solver=SOLVERS[name])
    assert info.converged
    assert x.dtype == dtype
    assert_close(x, [1, 1], 3e-4, 1e-7)


def test_a_fixed_step_follows_the_closed_form_and_the_history_is_padded(dtype):
    curvature, solver = (
        jnp.array([1.0, 4.0]),
        GradientDescent(step_size=0.2, max_iter=200, history=True),
    )
    x, info = sl.minimize(bowl, jnp.ones(2), args=(curvature,), solver=solver)
    steps = np.minimum(np.arange(201), int(info.n_iter))[:, None]
    assert info.n_iter < 200
    assert_close(info.history.params, np.array([0.8, 0.2]) ** steps, 1e-6, 1e-14)
    assert_close(info.history.objective, info.history.params**2 @ curvature / 2, 1e-6, 1e-14)
    np.testing.assert_array_equal(info.history.params[-1], x)


def test_the_exact_search_takes_cauchys_step(dtype):
    curvature = np.array([1.0, 9.0])
    solver = GradientDescent(line_search=Exact(), max_iter=200, history=True)
    _, info = sl.minimize(bowl, jnp.array([9.0, 1.0]), args=(curvature,), solver=solver)
    assert_close(info.history.params[1:3], [[7.2, -0.8], [5.76, 0.64]], 1e-5, 1e-9)


def test_step_sizes_can_be_vmapped_and_fail_alone():
    def status(step_size):
        solver = GradientDescent(step_size=step_size, max_iter=300)
        return sl.minimize(bowl, jnp.ones(2), args=(1.0,), solver=solver)[1].status

    statuses = jax.vmap(status)(jnp.array([0.5, 1e-4, 10.0, -1.0]))
    assert [sl.Status(int(code)).name for code in statuses] == [
        "CONVERGED",
        "MAX_ITER",
        "NONFINITE",
        "INVALID_INPUT",
    ]


def test_a_new_learning_rate_does_not_recompile():
    def steps(rate):
        solver = Optax(optax.sgd, learning_rate=rate)
        return int(sl.minimize(bowl, np.ones(2), args=(1.0,), solver=solver)[1].n_iter)

    slow = steps(0.1)
    with count_compilations() as compilations:
        assert steps(1) == 1 < slow
    assert not compilations


@pytest.mark.parametrize(
    ("function", "start", "lowest"),
    [
        (lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1.0, 0.0], 0),
        (lambda x: (x[0] + x[1] - 2) ** 2, [5.0, 7.0], 0),
        (lambda x: jnp.sum(x**4) + x[0] * x[1], [0.0, 0.0], -1 / 8),
        (lambda x: jnp.sum(jnp.sqrt(1 + x**2)), [30.0, -4.0], 2),
        (lambda x: jnp.sum(x - jnp.log(x)), [50.0, 0.01], 2),
    ],
    ids=["toward a saddle", "singular", "on a saddle", "overshooting", "leaving the domain"],
)
def test_newton_is_safe(dtype, function, start, lowest):
    _, info = sl.minimize(function, jnp.array(start), solver=Newton())
    assert info.converged
    assert_close(info.objective, lowest, 1e-6, 1e-13)


def test_the_scale_of_a_function_does_not_pass_for_convergence(dtype):
    def scaled(x, scale, level):
        return level + scale * rosenbrock(x * jnp.array([1e3, 1e-3]))

    for scale, level in [(1e-12, 0.0), (1e12, 0.0), (1.0, 100.0)]:
        x, _ = sl.minimize(scaled, jnp.array([-1.2e-3, 1e3]), args=(scale, level))
        assert_close(x, [1e-3, 1e3], 1e-4, 1e-8, floor=0)


def test_a_function_with_no_minimum_warns():
    for solver in (Newton(), LBFGS()):
        with pytest.warns(sl.ConvergenceWarning):
            sl.minimize(lambda x: x[0] + x[1] ** 2, jnp.ones(2), solver=solver)


def test_derivatives_pass_through_args_and_closures(dtype):
    def root(a, b):
        best, _ = sl.minimize(lambda p, a: jnp.exp(p["x"]) - a * b * p["x"], {"x": 0.0}, args=(a,))
        return best["x"]

    hessian = jax.jit(jax.hessian(lambda ab: root(*ab)))(jnp.array([2.0, 4.0]))
    assert_close(hessian, [[-1 / 4, 0], [0, -1 / 16]], 1e-5, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient", "newton"])
def test_a_linear_model_takes_the_textbook_steps(dtype, rng, method):
    X, y = rng.normal(size=(50, 2)) * [1, 2] + 1, rng.integers(0, 2, 50)
    options = {"max_iter": 2, "history": True}
    solver = Newton(**options) if method == "newton" else GradientDescent(step_size=0.3, **options)
    with pytest.warns(sl.ConvergenceWarning, match="MAX_ITER"):
        path = sl.fit(sl.LogisticRegression(solver=solver), X, y).info.history.params
    design, x = np.c_[np.ones(50), X], np.zeros(3)
    for step in (1, 2):
        p = expit(design @ x)
        hessian = design.T @ (design * (p * (1 - p))[:, None]) / 50
        x = (
            x
            - (np.linalg.inv(hessian) if method == "newton" else 0.3 * np.eye(3))
            @ design.T
            @ (p - y)
            / 50
        )
        assert_close(np.r_[path.intercept[step], path.coef[step]], x, 1e-5, 1e-12)


@pytest.mark.slow
def test_small_units_do_not_pass_for_convergence_in_a_linear_model(rng):
    X = rng.normal(size=(50, 2))
    X, y = X * [1, 1e-7], X @ [1, 2]
    with pytest.warns(sl.ConvergenceWarning, match="MAX_ITER"):
        sl.fit(sl.LinearRegression(solver=GradientDescent(step_size=0.5, max_iter=500)), X, y)
    for solver in (GradientDescent(max_iter=500), LBFGS()):
        result = sl.fit(sl.LinearRegression(solver=solver), X, y)
        assert_close(result.params.coef, [1, 2e7], 1e-5)
