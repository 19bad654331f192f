"""Combinations of coefficients, written with their names."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.features.arithmetic import Number, evaluate
from jaxsl.features.syntax import Node, parse, require_arithmetic
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.inputs import (
    describe_method,
    prepare_training_rows,
    require_own_rows,
    with_reference_placed,
)
from jaxsl.inference.linearised import Reported, for_each_output, linearised
from jaxsl.inference.names import coefficient_names
from jaxsl.inputs.levels import listed
from jaxsl.inputs.queries import require_fit
from jaxsl.reports.fits import class_names
from jaxsl.reports.terms import scores_of
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import epsilon, nan_unless


def contrast(result: Fit, X: Any, y: Any = None, *, of: Any, **options: Any) -> Estimates:
    r"""Estimate a combination of coefficients, such as the difference between two levels.

    For the combination `a' b` of coefficients with covariance `V`,

    $$
    \mathrm{se} = \sqrt{a^\top V a}
    $$

    For one that is not linear, such as a ratio, `a` is its gradient.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        of: Arithmetic on the names in the summary, such as `"race[black] - race[other]"`, in which
            a factor's reference level stands for zero. Or a list of such texts, or a dict of them.
            It is parsed, and never run as Python.
        **options: Those of `summary`, such as `cov=` and `level=`.

    Returns:
        An `Estimates`, with an `estimate`, `se`, `p_value` and `conf_int`. A list or a dict gives
            them an axis, and so do several scores a row. `exp()` turns them into ratios.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"diet": list("aabbcc"), "gain": [1, 2, 4, 5, 2, 4]})
        >>> result = sl.fit(sl.LinearRegression(), frame, "gain ~ diet")
        >>> found = sl.inference.contrast(result, frame, of="diet[b] - diet[c]")
        >>> print(f"{found.estimate:.1f} +- {found.se:.1f}")
        1.5 +- 1.0
    """
    is_one = isinstance(of, str)
    texts = dict(of) if isinstance(of, Mapping) else of
    if is_one or isinstance(of, list | tuple):
        texts = {text: text for text in ([of] if is_one else of)}
    if not (isinstance(texts, dict) and texts and all(isinstance(t, str) for t in texts.values())):
        raise TypeError(f'of must be text such as "a - b", or a list or a dict of it, not {of!r}.')

    def for_one(result: Fit) -> Estimates:
        fitted, data, method = prepare_training_rows(result, X, y, **options)
        reported, _, status = fallbacks_on_demand(linearised, fitted, data, method)
        require_own_rows(result, status)
        known = _places(result, len(reported.coef))
        nodes = tuple(_parsed(text, known) for text in texts.values())
        estimate, se, test_se, df = _combined(reported, nodes, is_one)
        scores = None
        if estimate.ndim > (not is_one):
            count = estimate.shape[-1] + (method.contrast is not None)
            every = scores_of(count, labels, result.model)[0]
            scores = tuple(s for k, s in enumerate(every) if k != options.get("reference"))
        level, text = jax.device_put(method.level), describe_method(result, data, method)
        return Estimates(estimate, se, df, level, status, names, scores, "", text, test_se)

    require_fit(result)
    names, labels = tuple(map(str, texts)), class_names(result._labels)
    options = with_reference_placed(result, options)
    return result.map(for_one)


def _places(result: Fit, count: int) -> dict[str, int]:
    """Each name's place among the coefficients. A reference level's is one past the last."""
    known = {name: place for place, name in enumerate(coefficient_names(result, count))}
    for source in result._schema or ():
        for label in (source.name, f"C({source.name})"):
            first, *others = (f"{label}[{level}]" for level in source.levels or ("",))
            if any(name in known for name in others) and not source.first_code:
                known.setdefault(first, count)
    return known


def _parsed(text: str, known: dict[str, int]) -> Node:
    """A name may hold signs and brackets, so each is first replaced by `b` and its place."""
    names = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    name = re.compile(rf"`?(?<![\w.])({names})(?![\w.\[])`?")
    rest = re.sub(r"\b[a-z]\w*\(|\d\.?[eE][-+]?\d", "", name.sub("", text))
    if not name.search(text) or (stray := re.search(r"[^\W\d][^\s()*/+]*", rest)):
        what = repr(stray[0]) if name.search(text) and stray else repr(text)
        raise ValueError(f"{what} names no coefficient. They are {listed(known, most=20)}.")
    node, after_bar = parse(name.sub(lambda found: f"b{known[found[1]]}", text))
    require_arithmetic(node)
    if after_bar is not None:
        raise ValueError(f"A contrast is arithmetic, and {text!r} has a |.")
    return node


@compiled_with("nodes", "is_one")
def _combined(reported: Reported, nodes: tuple[Node, ...], is_one: bool) -> tuple[Array, ...]:
    def combine(coef: Array) -> Array:
        padded = jnp.pad(coef, (0, 1))
        used = {name: Number(padded[int(name[1:])], 0.0) for n in nodes for name in n.names()}
        return jnp.stack([evaluate(node, used, jnp).whole for node in nodes]).astype(coef.dtype)

    def for_output(reported: Reported) -> tuple[Array, ...]:
        def for_score(coef: Array, identified: Array) -> tuple[Array, ...]:
            gradients = jax.jacrev(combine)(coef)
            is_used = gradients != 0
            loadings = jnp.where(is_used[..., None], gradients[..., None] * identified[None], 0)
            se = reported.distribution.standard_errors(loadings.sum(axis=1))
            # A difference can be identified though neither of its coefficients is.
            missed = jnp.abs(gradients @ reported.missed).max(axis=1)
            is_identified = missed <= epsilon(coef) ** 0.5 * (jnp.abs(gradients) @ reported.scale)
            se = jax.vmap(nan_unless)(is_identified, se)
            is_biased = jnp.any(is_used & reported.is_penalised[None], axis=1)
            is_biased &= not reported.distribution.is_posterior
            return combine(coef), se, jax.vmap(nan_unless)(~is_biased, se)

        figures = jax.vmap(for_score, 1, 1)(reported.coef, reported.identified)
        figures = figures if reported.coef.shape[1] > 1 else tuple(part[:, 0] for part in figures)
        return *(part[0] if is_one else part for part in figures), reported.distribution.df

    return for_each_output(for_output, reported)
