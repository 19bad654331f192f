"""Cross-validating many ridge penalties for many outputs, with one spectrum for each split."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, add_offset
from jaxsl.core.model import Model
from jaxsl.models.linear import Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.placement import on_device
from jaxsl.selection.shared_data import SharedData
from jaxsl.selection.splits import Splits, held_out_rows
from jaxsl.solvers.linear.spectral import has_spectrum, spectrum_of

_SPECTRA_AT_ONCE = 5


def validate_ridge(shared: SharedData, splits: Splits, metric: Any, models: Sequence[Model]) -> Any:
    """The scores of models that differ in `l2` alone, or None if a spectrum does not serve."""
    model: Any = models[0]
    is_plain = isinstance(model, Linear) and type(model).fit is Linear.fit and not model.solver
    if not is_plain or metric.is_own or type(shared.data.X) is not Columns:
        return None
    if any(np.ndim(each.l2) or each.reads_terms for each in models):  # type: ignore[attr-defined]
        return None
    if not has_spectrum(jax.eval_shape(Linear.problem, model, shared.data)):
        return None
    penalties = np.array([each.l2 for each in models], shared.data.X.dtype)  # type: ignore[attr-defined]
    shared = on_device(shared.anonymous())
    sides = list(zip(splits.train, splits.test, held_out_rows(splits), strict=True))
    outcomes = []
    # OpenBLAS's threads spin after each factorisation, so a few are made before any scoring.
    for start in range(0, len(sides), _SPECTRA_AT_ONCE):
        own = sides[start : start + _SPECTRA_AT_ONCE]
        spectra = [_rotated(shared, model, train, rows) for train, _, rows in own]
        outcomes += [
            _scored(shared, metric, model, penalties, spectrum, np.asarray(test)[rows], rows)
            for spectrum, (_, test, rows) in zip(spectra, own, strict=True)
        ]
    scores, is_served = zip(*outcomes, strict=True)
    return jax.tree.map(lambda *parts: np.stack(parts, axis=1), *scores) if all(is_served) else None


@compiled
def _rotated(shared: SharedData, model: Linear, train: Array, rows: Array) -> tuple[Any, ...]:
    problem = model.problem(shared.weighted(train))
    spectrum = spectrum_of(problem)
    level = spectrum.level[:1] + problem.centring.response[None] if problem.centring else 0
    return spectrum, problem.design.take(rows).matvec(spectrum.directions), level


@compiled
def _scored(
    shared: SharedData,
    metric: Any,
    model: Linear,
    penalties: Array,
    found: Any,
    test: Array,
    rows: Array,
) -> tuple[Array, Array]:
    spectrum, rotated, level = found
    held_out = shared.replace(data=shared.data.take(rows))

    def score(l2: Array) -> Array:
        scores = add_offset(spectrum.scores(rotated, l2) + level, held_out.data.offset)
        return held_out.measure(metric, model, scores, test)

    return lax.map(score, penalties), spectrum.serves(penalties)
