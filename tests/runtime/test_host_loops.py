"""A program gives the same answer with its outer loops on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import jaxsl as sl
from jaxsl.runtime import compiling, effort
from jaxsl.runtime.host_loops import has_heavy_loops, host_driven
from tests.support import assert_close, coefficients


@pytest.fixture
def _everything_is_heavy(monkeypatch):
    monkeypatch.setattr(effort, "_HEAVY_NUMBERS", 0)


def collatz_steps(start):
    def advance(state):
        number, count = state
        return lax.cond(number % 2, lambda: 3 * number + 1, lambda: number // 2), count + 1

    return jax.jit(lambda: lax.while_loop(lambda s: s[0] > 1, advance, (start, 0)))()[1], 7.0


@pytest.mark.usefixtures("_everything_is_heavy")
def test_loops_branches_and_constants_are_followed():
    program = jax.make_jaxpr(collatz_steps)(1)
    assert has_heavy_loops(program)
    run = host_driven(program, lambda part, _: jaxpr_as_fun(part))
    assert [float(result) for result in run(jnp.int32(27))] == [111, 7]
    assert int(run(jnp.int32(1))[0]) == 0


@pytest.mark.slow
def test_a_large_fit_is_driven_from_the_host_and_no_part_copies_x(rng, monkeypatch):
    X = rng.standard_normal((70_000, 64), np.float32)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0
    sizes = []

    class Watched(compiling._Part):
        def __call__(self, *args):
            results = super().__call__(*args)
            sizes.extend(result.size for result in results)
            return results

    monkeypatch.setattr(compiling, "_Part", Watched)
    compiling.forget_programs()
    model = sl.LogisticRegression(l2=1e-4)
    driven = sl.fit(model, X, y)
    assert 0 < max(sizes) < X.size / 4
    whole = jax.jit(sl.fit)(model, X, y)
    assert_close(coefficients(driven), coefficients(whole), 1e-5)
