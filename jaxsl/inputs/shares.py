"""How common each level was in training, which is what an average level is made of."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.dataset import Dataset
from jaxsl.core.schema import Schema, first_features
from jaxsl.linalg.coded import CodedColumns
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.tracing import is_traced


def level_shares(data: Dataset, schema: Schema | None) -> Any:
    """The weighted mean of each indicator, or None if there are none."""
    placed = zip(schema or (), first_features(schema or ()), strict=True)
    spans = tuple((start, start + s.width) for s, start in placed if s.levels is not None)
    if not spans:
        return None
    if is_traced((data.X, data.weight)):
        return _traced_shares(data.X, data.weight, spans)
    X, weight = jax.device_get((data.X, data.weight))
    return jax.device_put(_shares(np, X, weight, spans))


def average_levels(schema: Schema, shares: Any) -> tuple[Any, ...]:
    """Each factor's part of the `shares`. Without them, its levels count alike."""
    factors = [source for source in schema if source.levels is not None]
    if shares is None:
        counts = (max(1, len(s.levels or ()) - s.first_code) for s in factors)
        return tuple(np.full(s.width, 1 / count) for s, count in zip(factors, counts, strict=True))
    shares = shares if is_traced(shares) else np.asarray(shares)
    placed = zip(factors, first_features(factors), strict=True)
    return tuple(shares[start : start + source.width] for source, start in placed)


def _shares(backend: Any, X: Any, weight: Any, spans: tuple[tuple[int, int], ...]) -> Any:
    weight = backend.ones(X.shape[0], X.dtype) if weight is None else weight

    def totals(factor: Any) -> Any:
        count = {"length" if backend is jnp else "minlength": factor.width + 2}
        return backend.bincount(factor.codes, weight, **count)[1 : 1 + factor.width]

    if isinstance(X, CodedColumns):
        parts = [totals(factor) for factor in X.values.factors]
    else:
        blocks = (X.values[:, a:b] + X.origin[None, a:b] == 1 for a, b in spans)
        parts = [backend.einsum("i,ij->j", weight, block.astype(X.dtype)) for block in blocks]
    return (backend.concatenate(parts) / weight.sum()).astype(X.dtype)


@compiled_with("spans")
def _traced_shares(X: Any, weight: Any, spans: tuple[tuple[int, int], ...]) -> Any:
    return _shares(jnp, X, weight, spans)
