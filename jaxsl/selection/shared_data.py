"""One data set, prepared once, on which many models are fitted and scored."""

import contextlib
import warnings
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_prepared
from jaxsl.api.outcome import check
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.schema import Schema
from jaxsl.core.status import (
    ConvergenceWarning,
    FitError,
    Info,
    SeparationWarning,
    Status,
    wants_fallback,
)
from jaxsl.inputs.scoring import Scored
from jaxsl.inputs.training import Prepared, audit, prepare_inputs
from jaxsl.metrics.base import Metric
from jaxsl.metrics.regression import deviance
from jaxsl.models.pipeline import innermost
from jaxsl.runtime.tracing import is_eager, is_traced


class SharedData(Pytree):
    data: Dataset
    labels: Labels | None
    key: Array | None
    schema: Schema | None = static()

    @classmethod
    def prepare(
        cls, model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, classes: Any, key: Any
    ) -> tuple[Model, Self]:
        model, data, labels, schema = prepare_inputs(model, X, y, sample_weight, offset, classes)
        return model, cls(data, labels, key, schema)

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
        self, metric: Metric, model: Model, scores: Array, weight: Array | None = None
    ) -> Array:
        data = self.weighted(weight)
        weight = data.row_weights
        y = data.y
        prediction = _prediction(metric, model, scores, data.n_classes)
        if not metric.is_own:
            if metric.formula is deviance.formula and metric.loss is None:
                metric = metric.using(loss=getattr(innermost(model), "loss", None))
            return metric.evaluate(Scored(y, prediction, weight, data.n_classes or 0))
        if self.labels is not None and self.labels.numbers is not None:
            y = self.labels.numbers[y]
            prediction = self.labels.numbers[prediction] if metric.needs == "labels" else prediction
        value = jnp.asarray(metric(y, prediction, sample_weight=weight), scores.dtype)
        undecided = jnp.isnan(scores).reshape(self.n_rows, -1).any(axis=1)
        return jnp.where(jnp.any(undecided & (weight > 0)), jnp.nan, value)


def needs_fallback(result: Fit) -> Array:
    """Of a single fit. The input was valid unless its status says otherwise."""
    status = result.info.status
    is_valid = status != Status.INVALID_INPUT.value
    return wants_fallback(is_valid, status, (result.params, result._state))


def warn_of_failures(info: Info) -> None:
    """Warn the caller of a verb, naming the entries of a batch that failed, if that is known."""
    if not is_traced(info.status):
        try:
            check(info)
        except FitError as error:
            separated = np.isin(info.status, (Status.CONVERGED, Status.SEPARATED)).all()
            warnings.warn(
                str(error), SeparationWarning if separated else ConvergenceWarning, stacklevel=3
            )


def require_metric(metric: Any) -> None:
    if not isinstance(metric, Metric):
        raise TypeError(
            "metric must be one of jaxsl.metrics, or metrics.metric(f, needs=, "
            f"greater_is_better=), not {metric!r}."
        )


def _prediction(metric: Metric, model: Model, scores: Array, n_classes: int | None) -> Array:
    needs = metric.needs
    if needs != "scores" and (needs == "mean") != (n_classes is None):
        kind = "a regression" if n_classes is None else "a classifier"
        raise TypeError(f"{metric} needs {needs}, and this {type(model).__name__} is {kind}.")
    if needs == "labels":
        return model.positions(scores)
    if needs == "scores" and not metric.is_own and scores.ndim == 2:
        # Of K scores only the differences may mean anything, and probabilities allow for that.
        with contextlib.suppress(TypeError):
            return model.probabilities(scores)
    if needs == "scores":
        return scores
    return model.mean(scores) if needs == "mean" else model.probabilities(scores)


def _all_rows(data: Dataset) -> Any:
    # A NumPy array would become a constant of the program, as long as the data.
    return (np if is_eager() else jnp).ones(len(data.y), bool)
