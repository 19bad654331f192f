"""What the tables of inference share: figures that are derived when they are asked for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.inference.student import (
    critical_value,
    critical_value_on_host,
    two_sided_p,
    two_sided_p_on_host,
)
from jaxsl.runtime.tracing import is_traced

MAX_ROWS = 120
PENALISED = (
    "A penalty biases its terms, so they have no tests or intervals; laplace gives a posterior."
)


def derived(
    on_host: Callable[..., Any], traceable: Callable[..., Array], batch_ndim: int, *figures: Any
) -> Array:
    """Concrete figures are worked on in NumPy, so that a table prints without compiling.

    Each is lined up with the first: it is one number for each fit, or one for each output.
    """

    if is_traced(figures):
        return traceable(*_lined_up(batch_ndim, [jnp.asarray(figure) for figure in figures]))
    with np.errstate(all="ignore"):
        values = precise(on_host, batch_ndim, *figures).astype(figures[0].dtype)
    # JAX has no subnormal numbers.
    is_subnormal = np.abs(values) < np.finfo(values.dtype).tiny
    return jax.device_put(np.where(is_subnormal, values.dtype.type(0), values))


def precise(on_host: Callable[..., Any], batch_ndim: int, *figures: Any) -> np.ndarray:
    """`derived`, in float64, which holds a p-value far below float32's least."""
    with np.errstate(all="ignore"):
        return np.asarray(on_host(*_lined_up(batch_ndim, [np.asarray(f, float) for f in figures])))


def _lined_up(batch_ndim: int, figures: list[Any]) -> list[Any]:
    extras = ((1,) * (figures[0].ndim - figure.ndim) for figure in figures)
    shapes = (f.shape[:batch_ndim] + next(extras) + f.shape[batch_ndim:] for f in figures)
    return [figure.reshape(next(shapes)) for figure in figures]


def t_statistic(batch_ndim: int, estimate: Array, se: Array) -> Array:
    return derived(np.divide, jnp.divide, batch_ndim, estimate, se)


def t_p_value(batch_ndim: int, estimate: Array, se: Array, df: Array) -> Array:
    statistic = t_statistic(batch_ndim, estimate, se)
    return derived(two_sided_p_on_host, two_sided_p, batch_ndim, statistic, df)


def t_interval(batch_ndim: int, estimate: Array, se: Array, df: Array, level: Array) -> Array:
    on_host = functools.partial(_ends, np, critical_value_on_host)
    traceable = functools.partial(_ends, jnp, critical_value)
    return derived(on_host, traceable, batch_ndim, estimate, se, df, level)


def t_headings(df: Any, level: Any) -> list[str]:
    letter = "z" if np.isinf(df).all() else "t"
    levels = "/".join(f"{100 * each:g}%" for each in np.unique(np.asarray(level))[:3])
    return ["se", letter, "p", f"{levels} low", f"{levels} high"]


def t_cells(se: float, statistic: float, p_value: float, low: float, high: float) -> list[str]:
    if np.isnan(statistic):
        return [f"{se:.4g}", "no test: penalised" if se else "no test"]
    return [f"{se:.4g}", f"{statistic:.4g}", p_text(p_value), f"{low:.4g}", f"{high:.4g}"]


def p_text(p_value: float) -> str:
    return f"{p_value:.4g}" if p_value else "<1e-300"  # It underflowed.


def _ends(backend: Any, critical: Any, estimate: Any, se: Any, df: Any, level: Any) -> Any:
    reach = critical(level, df) * se
    return backend.stack([estimate - reach, estimate + reach], axis=-1)
