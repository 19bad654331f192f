"""An `l2` that is left for the marginal likelihood to choose."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree, static
from jaxsl.penalties.base import Features


class Evidence(Pytree):
    r"""An `l2` that maximises the marginal likelihood. `l2="evidence"` is `l2=Evidence()`.

    The coefficients have a Gaussian prior whose precision is `l2 * sum(w) / dispersion`, and the
    intercept a flat one. They are integrated out, by Laplace's approximation:

    $$
    l_2 = \mathrm{argmax} \int p(y \mid \beta, b) \, p(\beta \mid l_2) \, d\beta \, db
    $$

    The strengths that were found are in `result.model.l2`, so the result is the fit of a plain
    ridge. Several strengths make a banded ridge. They may also be asked for by name, as in
    `l2={"region": "evidence", "age": 0.1}`.

    Args:
        by: None for one strength, `"term"` for one for each term, or a label for each feature.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1], [-1], [1], [1]], [-3, -1, 1, 3]
        >>> result = sl.fit(sl.LinearRegression(l2="evidence"), X, y)
        >>> print(f"l2 {result.model.l2:.3f}, slope {result.params.coef[0]:.2f}")
        l2 0.143, slope 1.75

    References:
        MacKay (1992), "Bayesian interpolation", *Neural Computation*.
    """

    by: Any = static(default=None)

    def __post_init__(self) -> None:
        if self.by is None or (isinstance(self.by, str) and self.by == "term"):
            return
        if np.ndim(self.by) != 1 or hasattr(self.by, "keys"):
            raise ValueError(
                f'by must be None, "term", or a list of a label for each feature, not {self.by!r}.'
            )
        codes = np.unique(np.asarray(self.by), return_inverse=True)[1]
        vars(self)["by"] = tuple(codes.tolist())


def as_ridge(l2: Any) -> Any:
    """With `Evidence()` for the word, which JAX could not hold."""
    if isinstance(l2, Mapping):
        return {term: as_ridge(each) for term, each in l2.items()}
    if isinstance(l2, str) and l2 != "evidence":
        raise ValueError(f'l2 must be numbers or "evidence", not {l2!r}.')
    return Evidence() if isinstance(l2, str) else l2


def is_chosen(l2: Any) -> bool:
    return any(map(_is_evidence, jax.tree.leaves(l2, _is_evidence)))


def given_part(l2: Any) -> Any:
    """With zero for each strength that is to be chosen."""
    if isinstance(l2, Mapping):
        return {term: given_part(each) for term, each in l2.items()}
    return 0.0 if _is_evidence(l2) else l2


def blocks_of(l2: Any, features: Features) -> np.ndarray:
    """For each feature, a number for the strength that is chosen for it, or -1."""
    blocks = np.full(features.count, -1)
    if isinstance(l2, Mapping):
        for number, (term, span) in enumerate(features.spans("l2", l2).items()):
            if _is_evidence(l2[term]) and l2[term].by is not None:
                raise ValueError(f'l2[{term!r}] must be a number or "evidence".')
            blocks[span] = number if _is_evidence(l2[term]) else -1
    elif _is_evidence(l2):
        if isinstance(l2.by, tuple) and len(l2.by) != features.count:
            raise ValueError(f"by has {len(l2.by)} labels, but X has {features.count} columns.")
        blocks[:] = features.term_numbers() if l2.by == "term" else l2.by or 0
    return blocks


def found(l2: Any, features: Features, blocks: np.ndarray, ridge: Array) -> Any:
    """`l2` as it was given, with numbers from each feature's `ridge`."""

    def of(span: slice) -> Any:
        chosen = np.arange(features.count)[span][blocks[span] >= 0]
        return ridge[chosen[0]] if len(chosen) else ridge.dtype.type(0)

    if _is_evidence(l2) and l2.by == "term" and features.terms:
        l2 = {term.name: Evidence() for term in features.terms}
    if isinstance(l2, Mapping):
        spans = features.spans("l2", l2)
        return {term: of(spans[term]) if _is_evidence(each) else each for term, each in l2.items()}
    return of(slice(None)) if l2.by is None else ridge * (blocks >= 0)


def _is_evidence(node: Any) -> bool:
    return isinstance(node, Evidence)
