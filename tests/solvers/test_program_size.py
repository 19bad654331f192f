"""A program's size sets the time to compile it, and unlike that time it can be tested."""

import re

import jax
import numpy as np
import pytest

import jaxsl as sl
from jaxsl import losses

N, D = 500, 8
X = jax.ShapeDtypeStruct((N, D), np.float32)
LABELS = jax.ShapeDtypeStruct((N,), np.int32)
NUMBERS = jax.ShapeDtypeStruct((N,), np.float32)
DESCENT = sl.solvers.GradientDescent(step_size=0.1, max_iter=100)
# Each model, its y, and the most lines of StableHLO: alone, under vmap and under grad.
FITS = {
    "logistic": (sl.LogisticRegression(l2=0.01), LABELS, (1800, 2100, 2600)),
    "softmax": (sl.SoftmaxRegression(l2=0.01), LABELS, (2600, 3400, 4200)),
    "descent": (sl.LogisticRegression(l2=0.01, solver=DESCENT), LABELS, (1100, 1500, 2200)),
    "ridge": (sl.LinearRegression(l2=0.01), NUMBERS, (1100, 1400, 2000)),
    "lasso": (sl.LinearRegression(l1=0.01), NUMBERS, (2700, 3500, 3200)),
    "hinge": (sl.Linear(losses.Hinge(), l2=0.01), LABELS, (2200, 2500, 3400)),
    "poisson": (sl.Linear(losses.Poisson(), l2=0.01), NUMBERS, (1800, 2200, 2600)),
    "huber": (sl.Linear(losses.Huber(delta=1.0), l2=0.01), NUMBERS, (2300, 2900, 3400)),
    "robust scale": (sl.Linear(losses.Huber(), l2=0.01), NUMBERS, (2800, 3600, 6000)),
}


def fitter(name):
    model = FITS[name][0]
    classes = np.arange(3) if name == "softmax" else None
    return lambda X, y: sl.fit(model, X, y, classes=classes).params


def lowered(function, *args, platform="cpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", FITS)
def test_a_fit_under_jit_is_a_small_program(name):
    _, y, (most, *_) = FITS[name]
    assert len(lowered(fitter(name), X, y).splitlines()) <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_so_is_a_batch_of_fits_and_a_gradient(name):
    _, y, (_, mapped, differentiated) = FITS[name]
    batch = jax.ShapeDtypeStruct((5, N, D), np.float32)
    gradient = jax.grad(lambda X, y: fitter(name)(X, y).coef.ravel()[0])
    assert len(lowered(jax.vmap(fitter(name), (0, None)), batch, y).splitlines()) <= mapped
    assert len(lowered(gradient, X, y).splitlines()) <= differentiated


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["logistic", "ridge", "hinge"])
def test_a_large_x_is_never_whole_in_float64(name, platform):
    n_rows, n_columns = 2**19, 128
    large = jax.ShapeDtypeStruct((n_rows, n_columns), np.float32)
    y = jax.ShapeDtypeStruct((n_rows,), FITS[name][1].dtype)
    program = lowered(fitter(name), large, y, platform=platform)
    shapes = set(re.findall(r"tensor<([\dx]+)xf64>", program))
    sizes = [np.prod([int(side) for side in shape.split("x")]) for shape in shapes]
    assert n_columns**2 < max(sizes) <= n_rows * n_columns / 8
    assert ("lapack" in program) == (platform == "cpu")
