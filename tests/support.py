"""Real data, and comparisons that depend on the precision."""

import contextlib
import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from jax.extend.core import jaxprs_in_params

import jaxsl as sl

DATA = Path(os.environ.get("JAXSL_DATA", Path(__file__).parents[2] / "shared" / "data"))


def data_path(name):
    path = DATA / name
    if not path.exists():
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"{name} is not in the folder of real data; set JAXSL_DATA to that folder")
    return path


def read_csv(name, **options):
    return pd.read_csv(data_path(name), **options)


def expected(name):
    return json.loads(data_path(f"{name}/expected.json").read_text())


def by_precision(single, double):
    return double if jax.config.jax_enable_x64 else single


def assert_close(actual, desired, single=1e-4, double=1e-8, *, floor=1.0):
    """Entries agree to `single` or `double` of their size, or of `floor` if that is larger."""
    tolerance = by_precision(single, double)
    np.testing.assert_allclose(actual, desired, tolerance, tolerance * floor, equal_nan=False)


def coefficients(result):
    """The intercept and the slopes in one array."""
    intercept, coef = np.asarray(result.params.intercept), np.asarray(result.params.coef)
    return np.concatenate([intercept[None], coef])


def column(*values):
    return np.array(values, float)[:, None]


@contextlib.contextmanager
def count_compilations():
    """Yield a list that gains an entry for each program that XLA compiles."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def with_formula(formula, model):
    return sl.Pipeline([sl.features.Formula(formula)], model)


def equations_of(jaxpr):
    """Its own, and those of every loop, branch and call within it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)


def largest_array(function, *args):
    """How many numbers are in the largest array that a trace of `function` makes."""
    equations = equations_of(jax.make_jaxpr(function)(*args))
    return max(getattr(out.aval, "size", 0) for each in equations for out in each.outvars)
