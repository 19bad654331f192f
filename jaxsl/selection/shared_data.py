"""One data set, prepared once, on which many models are fitted and scored."""

import contextlib
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_prepared
from jaxsl.api.outcome import check
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.pytree import Pytree, along, static
from jaxsl.core.schema import Schema
from jaxsl.core.status import (
    ConvergenceWarning,
    FitError,
    Info,
    SeparationWarning,
    Status,
    is_usable,
    wants_fallback,
)
from jaxsl.inputs import arrays
from jaxsl.inputs.scoring import Scored
from jaxsl.inputs.training import Prepared, audit, prepare_inputs
from jaxsl.inputs.weights import counted, kind_of_weights
from jaxsl.linalg.sampling import typical_row
from jaxsl.losses.classification import Logistic, Probit
from jaxsl.metrics.base import Metric
from jaxsl.metrics.probabilities import log_loss
from jaxsl.metrics.regression import deviance
from jaxsl.models.on_features import behind_features
from jaxsl.runtime.batching import pooled
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.tracing import is_eager, is_traced
from jaxsl.selection.measures import Metrics

# The median of so many rows is typical enough.
_TYPICAL_ROWS = 128


class SharedData(Pytree):
    """`level` is what has been taken off y, if anything has. `has_repeats` is of the weights."""

    data: Dataset = along()
    labels: Labels | None
    key: Array | None
    schema: Schema | None = static()
    level: Array | None = None
    has_repeats: bool = static(default=False)

    @classmethod
    def prepare(
        cls, model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, classes: Any, key: Any
    ) -> tuple[Model, Self]:
        model, data, labels, schema = prepare_inputs(model, X, y, sample_weight, offset, classes)
        return model, cls(data, labels, key, schema)

    def anonymous(self) -> Self:
        """With no names, so that other tables share a program."""
        return self.replace(labels=self.labels and self.labels.anonymous(), schema=None)

    def for_resampling(self, model: Model, weights: str | None) -> Self:
        """Knowing whether a row is one observation, or as many as its weight."""
        loss = getattr(behind_features(model), "loss", None)
        kind = kind_of_weights(weights, loss, self.data)
        weight = self.data.weight
        are_flags = weight is None or (not is_traced(weight) and np.isin(weight, (0, 1)).all())
        data = counted(model, loss, self.data, kind)
        return self.replace(data=data, has_repeats=kind == "frequency" and not are_flags)

    def centred_for(self, *models: Model) -> Self:
        """With y measured from a typical value, so that scores and residuals keep their digits.

        The fits are then for scoring alone, since their parameters are not the user's.
        """
        if not all(model.shifts_with_y for model in models):
            return self
        rows = self.data.y, self.data.y_remainder, self.data.weight
        is_on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(rows))
        level, y, remainder = (_centred_on_host if is_on_host else _centred)(*rows)
        return self.replace(data=self.data.replace(y=y, y_remainder=remainder), level=level)

    def uncentred(self, scores: Array) -> Array:
        """The scores, or y, in the user's terms."""
        return scores if self.level is None else scores + self.level[None]

    @property
    def n_rows(self) -> int:
        return len(self.data.y)

    def weighted(self, weight: Array | None) -> Dataset:
        """The rows with `weight` on top of the user's own weights."""
        if weight is None:
            return self.data
        return self.data.replace(
            weight=weight if self.data.weight is None else weight * self.data.weight
        )

    def fit(self, model: Model, weight: Array | None = None, init: Any = None) -> Fit:
        data = self.weighted(weight)
        # X has been checked already, and a split can only delete rows.
        valid = data.valid & audit(model, data, _all_rows(data), allow_one_class=False)
        return fit_prepared(
            Prepared(model, data.replace(valid=valid), self.labels, self.schema), init, self.key
        )

    def scores(self, result: Fit) -> Array:
        """The fit's scores on every row."""
        return result._scores(self.data.mask_deleted_rows(), self.data.offset)

    def measure(
        self, metric: Metric | Metrics, model: Model, scores: Array, weight: Array | None = None
    ) -> Any:
        if isinstance(metric, Metrics):
            return {n: self.measure(each, model, scores, weight) for n, each in metric.each.items()}
        data = self.weighted(weight)
        weight = data.row_weights
        model = model.for_y(data.y)
        own: Any = getattr(behind_features(model), "loss", None)
        if (
            metric.formula is log_loss.formula
            and type(own) in (Logistic, Probit)
            and data.y.ndim == scores.ndim == 1
        ):
            # The other class's probability would take most of a search's scoring.
            logs = -own(scores, own.target(data.y, scores.dtype))
            return metric.evaluate(Scored(data.y, logs, weight, 2, linked=logs))
        prediction = _prediction(metric, model, scores, data.n_classes)
        if not metric.is_own:
            metric = with_loss_of(model, metric)
            linked = _linked(metric, model, scores)
            n_classes = data.n_classes or 0
            scored = Scored(data.y, prediction, weight, n_classes, data.y_remainder, linked=linked)
            scored = scored.replace(has_many_labels=model.has_many_labels)
            if metric.loss is not None and not metric.loss.depends_on_residual:
                y = self.uncentred(data.y)
                scored = scored.replace(y=y, prediction=self.uncentred(prediction))
            return metric.evaluate(scored)
        y = self.uncentred(data.y)
        prediction = self.uncentred(prediction)
        if self.labels is not None and self.labels.numbers is not None:
            y = self.labels.numbers[y] if y.ndim == 1 else y
            if metric.needs == "labels" and not model.has_many_labels:
                prediction = self.labels.numbers[prediction]
        value = jnp.asarray(metric(y, prediction, sample_weight=weight), scores.dtype)
        undecided = jnp.isnan(scores).reshape(self.n_rows, -1).any(axis=1)
        return jnp.where(jnp.any(undecided & (weight > 0)), jnp.nan, value)


def with_loss_of(model: Model, metric: Metric) -> Metric:
    """A deviance that names no family takes this model's."""
    if metric.formula is not deviance.formula or metric.loss is not None:
        return metric
    return metric.using(loss=getattr(behind_features(model), "loss", None))


def needs_fallback(result: Fit) -> Array:
    """Of a single fit. The input was valid unless its status says otherwise."""
    status = result.info.status
    is_valid = status != Status.INVALID_INPUT.value
    return wants_fallback(is_valid, status, (result._wrapped_params, result._state))


def warn_of_failures(info: Info) -> None:
    """Warn the caller of a verb, naming the entries of a batch that failed, if that is known."""
    if not is_traced(info.status):
        try:
            check(info)
        except FitError as error:
            status = np.asarray(info.status)
            separated = np.all(is_usable(status) | (status == Status.SEPARATED))
            warnings.warn(
                str(error), SeparationWarning if separated else ConvergenceWarning, stacklevel=3
            )


def _prediction(metric: Metric, model: Model, scores: Array, n_classes: int | None) -> Array:
    needs = metric.needs
    if needs != "scores" and (needs == "mean") != (n_classes is None):
        kind = "a regression" if n_classes is None else "a classifier"
        raise TypeError(f"{metric} needs {needs}, and this {type(model).__name__} is {kind}.")
    if needs == "labels":
        return model.positions(scores)
    if needs == "scores" and not (metric.is_own or model.has_many_labels) and scores.ndim == 2:
        # Of K scores only the differences may mean anything, and log odds allow for that.
        with contextlib.suppress(TypeError):
            return _log_odds(model.log_probabilities(scores))
    if needs == "scores":
        return scores
    return model.mean(scores) if needs == "mean" else model.probabilities(scores)


def _linked(metric: Metric, model: Model, scores: Array) -> Array | None:
    """The prediction on a scale where it is not rounded to the end of its range."""
    if metric.needs == "probabilities":
        return model.log_probabilities(scores)
    own = getattr(behind_features(model), "loss", None)
    if own is None or metric.loss is None or own.depends_on_residual:
        return None
    links = [(type(loss).mean, getattr(loss, "link", None)) for loss in (own, metric.loss)]
    return scores if links[0] == links[1] else None


def _log_odds(logs: Array) -> Array:
    """Of each class against the rest. They rank rows as probabilities do, with no ties near one."""
    is_top = jax.nn.one_hot(logs.argmax(axis=1), logs.shape[1], dtype=bool)
    others = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, logs), axis=1, keepdims=True)
    return logs - jnp.where(is_top, others, jnp.log1p(-jnp.exp(logs)))


def _centred_on_host(y: Any, remainder: Any, weight: Any) -> tuple[Any, Any, Any]:
    live = np.arange(len(y)) if weight is None else np.flatnonzero(weight > 0)
    sample = y[live[:: 1 + len(live) // _TYPICAL_ROWS]]
    level = np.asarray(np.quantile(sample, 0.5, axis=0, method="lower"))
    with np.errstate(invalid="ignore", over="ignore"):
        if remainder is None:
            return level, y - level, None
        exact = (y.astype(np.float64) - level) + remainder
        held = exact.astype(y.dtype)
    return level, held, arrays.remainder(exact, held)


@compiled
def _centred(y: Array, remainder: Array | None, weight: Array | None) -> tuple[Any, Any, Any]:
    shared = None if weight is None else pooled(weight, unless_batched=y)
    level = typical_row(y.reshape(len(y), -1), shared).reshape(y.shape[1:])
    return level, y - level[None], remainder


def _all_rows(data: Dataset) -> Any:
    # A NumPy array would become a constant of the program, as long as the data.
    return (np if is_eager() else jnp).ones(len(data.y), bool)
