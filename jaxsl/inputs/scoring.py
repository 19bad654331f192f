"""Checking a metric's arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.labels import Labels
from jaxsl.core.model import Task
from jaxsl.core.pytree import (
    FINITE,
    INDICATORS,
    PROBABILITIES,
    UNIT_INTERVAL,
    Axis,
    Pytree,
    along,
    static,
)
from jaxsl.inputs.arrays import AnyArray, as_numbers, remainder, rounded, working_dtype
from jaxsl.inputs.label_tables import is_label_table, read_label_table
from jaxsl.inputs.labels import encode_labels, in_order, plain_labels
from jaxsl.inputs.training import read_weight, within
from jaxsl.inputs.vectors import declared_order, read_labels, read_numbers, require_aligned
from jaxsl.runtime.tracing import is_traced


class Scored(Pytree):
    """Responses beside their predictions. Labels are positions in the classes, or -1 for none.

    y may be an (n, K) table instead: of probabilities, or with `has_many_labels` of 0 and 1.

    Attributes:
        y_remainder, remainder: what rounding took off y, and off the prediction.
        linked: where they are known better than the prediction, the logarithms of (n, K)
            probabilities or of the true class's, or a regression's scores on the scale of its link.
    """

    y: Array = along(Axis.ROWS)
    prediction: Array = along(Axis.ROWS)
    weight: Array = along(Axis.ROWS, fill=0)
    n_classes: int = static(default=0)
    y_remainder: Array | None = along(Axis.ROWS, default=None)
    remainder: Array | None = along(Axis.ROWS, default=None)
    linked: Array | None = along(Axis.ROWS, default=None)
    has_many_labels: bool = static(default=False)
    labels: Labels | None = None

    def by_class(self, labels: Array) -> Array:
        """Positions as a table of 0 and 1. A table stays as it is."""
        if labels.ndim == 2:
            return labels.astype(self.weight.dtype)
        return jax.nn.one_hot(labels, self.n_classes, dtype=self.weight.dtype)

    @property
    def residuals(self) -> Array:
        lost = or_zero(self.y_remainder) - or_zero(self.remainder)
        return lax.optimization_barrier(self.y - self.prediction) + lost

    def map_rows(self, function: Callable[[Array], Array]) -> "Scored":
        """With `function` applied to every array but the weights."""
        return jax.tree.map(function, self.replace(weight=None)).replace(weight=self.weight)

    def average(self, rows: Array) -> Array:
        weight = self.weight / self.weight.max()
        weighted = jnp.expand_dims(weight, range(1, rows.ndim)) * rows.astype(weight.dtype)
        # A deleted row stands in for a live one, whose value may be infinite.
        live = jnp.expand_dims(weight > 0, range(1, rows.ndim))
        return jnp.where(live, weighted, 0).sum(axis=0) / weight.sum()


def or_zero(remainder: Array | None) -> Array | int:
    return 0 if remainder is None else remainder


def prepare_scored(
    needs: str, y: Any, prediction: Any, sample_weight: Any, classes: Any, counts_classes: bool
) -> Scored:
    """`counts_classes` is False for a metric that only compares labels, and so needs no list."""
    declared = declared_order(y)
    require_aligned(y=y, prediction=prediction, sample_weight=sample_weight)
    y = (read_numbers if needs == "mean" else read_labels)("y", y)
    prediction = (read_labels if needs == "labels" else read_numbers)("prediction", prediction)
    is_table = needs in ("probabilities", "scores") and prediction.ndim == 2
    shapes = (prediction.shape, prediction.shape[:1]) if is_table else (prediction.shape,)
    if not y.size or y.ndim == 0 or y.shape not in shapes:
        raise ValueError(
            f"y has shape {y.shape}, and prediction {prediction.shape}: they must have an entry "
            "for each of the same rows. To score a batch of predictions, use jax.vmap."
        )
    dtype = working_dtype(prediction if needs != "labels" else np.zeros(0))
    weight = read_weight(sample_weight, len(y), dtype)
    weights: Any = np.ones(len(y), dtype) if weight is None else weight
    required = np.zeros(len(y), bool) if is_traced(weights) else np.asarray(weights) > 0
    if needs == "labels" and is_label_table(y):
        y, guess = (
            within(INDICATORS, name, as_numbers(name, table), dtype, required)
            for name, table in (("y", y), ("prediction", prediction))
        )
        return Scored(y, guess, weights, y.shape[1], has_many_labels=True)  # type: ignore[arg-type]
    if needs == "labels":
        truth, guess, labels = _encode_both(
            y, prediction, weight, classes, counts_classes, declared
        )
        return Scored(truth, guess, weights, labels.count, labels=labels)
    held: Any = rounded(prediction, dtype)
    lost: Any = remainder(prediction, held)
    if needs == "mean":
        response: Any = within(FINITE, "y", y, dtype, required)
        return Scored(response, held, weights, 0, remainder(y, response), lost)  # type: ignore[arg-type]
    index: Any
    if is_label_table(y):
        support = UNIT_INTERVAL if needs == "scores" else PROBABILITIES
        index, labels = read_label_table(y, classes, support, required, dtype)
        n_classes = labels.count
        if needs == "scores":  # Each column is ranked by itself, whichever kind of table it is.
            return Scored(index, held, weights, n_classes, remainder=lost, has_many_labels=True)
    else:
        index, n_classes = _encode_columns(y, held, weight, classes, declared)
    if needs == "scores" or lost is None:
        return Scored(index, held, weights, n_classes, remainder=lost)
    return Scored(index, held, weights, n_classes, linked=_logarithms(prediction, dtype))


def _logarithms(chances: AnyArray, dtype: np.dtype) -> Any:
    """Taken before a probability is rounded to 0 or to 1."""
    chances = np.asarray(chances, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(chances)
        table = logs if logs.ndim == 2 else np.stack([np.log1p(-chances), logs], axis=1)
    return table.astype(dtype)


def _encode_both(
    y: AnyArray,
    prediction: AnyArray,
    weight: Any,
    classes: Any,
    counts_classes: bool,
    declared: Any,
) -> tuple[Any, Any, Labels]:
    if classes is None and is_traced((y, prediction)):
        if not counts_classes:
            return (
                jnp.zeros(len(y), jnp.int32),
                jnp.int32(jnp.not_equal(y, prediction)),
                Labels(None, (0, 1), "int32"),
            )
        raise ValueError("The labels are traced, so their number is unknown; pass classes=.")
    if classes is None:
        parts = [
            plain_labels(*named)
            for named in (("y", np.asarray(y)), ("prediction", np.asarray(prediction)))
        ]
        if len({labels.dtype.kind in "biuf" for labels, _ in parts}) > 1:
            raise TypeError("Of y and prediction, one holds text and the other numbers.")
        live = weight is None or (not is_traced(weight) and np.asarray(weight) > 0)
        if (bad := parts[1][1] & live).any():
            raise ValueError(f"prediction is missing, NaN or infinite in row {bad.argmax()}.")
        classes = np.unique(np.concatenate([labels[~missing] for labels, missing in parts]))
        guesses = parts[1][0][~parts[1][1]]
        if (
            guesses.dtype.kind == "f"
            and (odd := np.setdiff1d(guesses[guesses % 1 != 0], parts[0][0])).size
        ):
            raise ValueError(
                f"prediction holds {odd[0]:g}, which is no label of y and looks like a probability "
                "or a score. This metric takes labels, as predict gives them."
            )
        classes = in_order(classes, declared)
        if len(classes) == 1 and counts_classes:
            raise ValueError(
                f"Only the label {classes[0].item()!r} occurs; pass classes= to list them all."
            )
        if len(classes) == 1:
            return *2 * [np.zeros(len(y), np.int32)], Labels(None, (0,), "int32")  # type: ignore[return-value]
    (index, labels), (guess, _) = (
        encode_labels(a, classes, Task.MULTICLASS, weight) for a in (y, prediction)
    )
    return index, guess, labels


def _encode_columns(
    y: AnyArray, table: AnyArray, weight: Any, classes: Any, declared: Any
) -> tuple[Any, int]:
    n_classes = table.shape[1] if table.ndim == 2 else 2
    index, labels = encode_labels(
        y,
        classes,
        Task.BINARY if n_classes == 2 and is_traced(y) else Task.MULTICLASS,
        weight,
        declared=declared,
    )
    if labels.count != n_classes:
        raise ValueError(
            f"prediction is for {n_classes} classes, but the labels are of {labels.count}; pass "
            "classes= to say which column is which."
        )
    return index, n_classes
