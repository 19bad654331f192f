"""Whether a status can be believed: float32 fits of awkward tables, judged in float64."""

import collections
import dataclasses
import functools
import os
import warnings

import jax
import numpy as np

import jaxsl as sl
from benchmarks import _references as references
from benchmarks._awkward import CLASSIFIERS, N_CLASSES, awkward_table

# For each smooth loss. The others are small, and get ten times as many.
N_SEEDS = int(os.environ.get("JAXSL_SEEDS", 10))
# Rows and columns at which each mode takes its curvature from a sample.
SHAPES = {"eager": (120_000, 24), "jit": (40_000, 12), "vmap": (40_000, 12), "stream": (70_000, 12)}
KINKED = ("lasso", "quantile", "hinge")
KINKED_SHAPE = (4000, 12)
# A right answer is within this many standard errors, or with kinks this share of the minimum.
MOST_ERRORS = 0.1
MOST_EXCESS = 1e-3

LOSSES = {
    "logistic": sl.losses.Logistic(),
    "probit": sl.losses.Probit(),
    "poisson": sl.losses.Poisson(),
    "gamma": sl.losses.Gamma(),
    "tweedie": sl.losses.Tweedie(power=1.5),
    "huber": sl.losses.Huber(delta=1.0),
    "softmax": sl.losses.Softmax(),
    "lasso": sl.losses.Squared(),
    "quantile": sl.losses.Quantile(references.QUANTILE),
    "hinge": sl.losses.Hinge(),
}


def _arguments(family, X, y, weight, offset):
    rows = {"X": X, "y": y, "sample_weight": weight}
    if family in CLASSIFIERS:
        return rows | {"classes": np.arange(N_CLASSES if family == "softmax" else 2)}
    return rows | {"offset": offset}


def _fit(family, model, *arrays):
    return sl.fit(model, **_arguments(family, *arrays))


_jitted = jax.jit(_fit, static_argnums=0)
_mapped = jax.jit(jax.vmap(_fit, (None, None, None, None, 0, None)), static_argnums=0)


def fits(mode, family, table):
    """Each fit that the mode makes, with the table that it is a fit to."""
    l1 = references.lasso_penalties(references.Rows(table)) if family == "lasso" else None
    model = sl.Linear(LOSSES[family], l1=l1)
    arrays = table.X, table.y, table.weight, table.offset
    if mode == "vmap":
        position = np.arange(len(table.y))
        counts = np.random.default_rng(0).poisson(size=len(position))
        shares = np.float32([position >= 0, position < 0.8 * len(position), counts])
        weights = shares * table.weight
        batch = _mapped(family, model, table.X, table.y, weights, table.offset)
        return [(batch[i], dataclasses.replace(table, weight=w)) for i, w in enumerate(weights)]
    if mode == "stream":
        pieces = list(zip(*(np.array_split(array, 9) for array in arrays), strict=True))
        batches = [_arguments(family, *piece) for piece in pieces]
        return [(sl.scale.fit_stream(model, lambda: iter(batches), progress=False), table)]
    return [((_jitted if mode == "jit" else _fit)(family, model, *arrays), table)]


def verdict(family, result, table):
    """One of "right", "WRONG", "FALSELY SEPARATED", "gave up" and "no reference"."""
    rows = references.Rows(table)
    level = sl.decision_function(result, np.float32(rows.centre[None]), offset=0.0)
    x = np.concatenate([level, result.params.coef], dtype=float)
    x = x[:, 1:] - x[:, :1] if family == "softmax" else x[:, None]
    with np.errstate(all="ignore"):
        is_right = (_is_lowest if family in KINKED else _is_near)(family, rows, x)
    status = sl.Status(int(result.info.status))
    if is_right is None:
        return "right" if status == sl.Status.SEPARATED else "no reference"
    if status == sl.Status.CONVERGED:
        return "right" if is_right else "WRONG"
    return "FALSELY SEPARATED" if status == sl.Status.SEPARATED else "gave up"


def _is_near(family, rows, x):
    constant = np.zeros_like(x)
    if family not in CLASSIFIERS:
        constant[0] = np.median(rows.y) if family == "huber" else np.log(rows.y.mean())
    estimate = references.newton(family, rows, [constant, x])
    if estimate is None:
        return None
    rounding = 8 * np.finfo(np.float32).eps * np.abs(estimate.coef)
    return np.all(np.abs(x[1:] - estimate.coef) <= MOST_ERRORS * estimate.se + rounding)


def _is_lowest(family, rows, x):
    best = references.kinked_minimiser(family, rows)
    if best is None:
        return None
    found, least = (references.kinked_objective(family, rows, each) for each in (x, best))
    # Even the minimiser loses this much when it is rounded to float32.
    rounding = references.kinked_objective(family, rows, np.float32(best).astype(float)) - least
    floor = np.finfo(np.float32).eps if family == "hinge" else 0  # Its minimum may be zero.
    return found <= least * (1 + MOST_EXCESS) + 4 * abs(rounding) + floor


def verdicts(mode, family, seeds, shape=None):
    """A (verdict, seed, flaws) for each fit."""
    shape = shape or (KINKED_SHAPE if family in KINKED else SHAPES[mode])
    for seed in seeds:
        table = awkward_table(seed, family, *shape)
        with warnings.catch_warnings(action="ignore"):
            for result, fitted in fits(mode, family, table):
                yield verdict(family, result, fitted), seed, table.flaws


def _counts(mode, families):
    total = collections.Counter()
    for family in families:
        seeds = range(10 * N_SEEDS if family in KINKED else N_SEEDS)
        for outcome, seed, flaws in verdicts(mode, family, seeds):
            total[outcome] += 1
            if outcome not in ("right", "no reference"):
                yield f"{family}, seed {seed}: {outcome}, with {', '.join(flaws)}"
    yield f"{total.total()} fits: " + ", ".join(f"{n} {name}" for name, n in total.most_common())


def _case(name, about, mode, families):
    case = functools.partial(_counts, mode, families)
    case.__name__ = name
    case.__doc__ = about
    return case


CASES = [
    *(
        _case(mode, f"Seven smooth losses on {n:,} x {d}.", mode, references.SMOOTH)
        for mode, (n, d) in SHAPES.items()
    ),
    *(_case(family, "On {:,} x {}.".format(*KINKED_SHAPE), "eager", [family]) for family in KINKED),
]
