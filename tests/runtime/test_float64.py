import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsl.runtime.float64 import in_float64

SMALL = np.float32([1e-12, 2e-12, 3e-12])


def recovered(small):
    """In float32, adding one would lose it."""
    one = np.ones(1)
    return in_float64(
        lambda a: ((a + one[0]) - jnp.asarray(one)[0], a.argmax()), small, dtype=np.float32
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda a: jax.tree.map(lambda *b: jnp.stack(b), *map(f, a)),
        jax.vmap,
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: jax.vmap(jax.jit(f)),
        lambda f: lambda a: jax.lax.map(f, a),
    ],
    ids=["eager", "vmap", "jit of vmap", "vmap of jit", "scan"],
)
def test_it_has_the_digits_and_leaves_x64_off(transform):
    small, place = transform(recovered)(SMALL)
    np.testing.assert_allclose(small, SMALL, 1e-3)
    assert (small.dtype, place.dtype) == (np.float32, np.int32)
    assert not jax.enable_x64.value


def test_it_is_a_constant_to_grad():
    gradient = jax.grad(lambda a: a * recovered(a)[0])(SMALL[0])
    np.testing.assert_allclose(gradient, SMALL[0], 1e-3)
