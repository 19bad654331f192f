"""What `metric=` may be: nothing, one metric, or several."""

from collections.abc import Mapping
from typing import Any

from jaxsl.core.labels import Labels
from jaxsl.core.pytree import Pytree
from jaxsl.metrics.base import Metric
from jaxsl.metrics.labels import accuracy
from jaxsl.metrics.regression import r_squared
from jaxsl.reports.text import describe


class Metrics(Pytree):
    """Several, by name."""

    each: dict[str, Metric]

    @property
    def is_own(self) -> bool:
        return any(metric.is_own for metric in self.each.values())


def read_metric(given: Any, labels: Labels | None) -> Metric:
    """The default is scikit-learn's."""
    if given is None:
        return r_squared if labels is None else accuracy
    require_metric(given)
    return given.for_classes(labels)


def read_metrics(given: Any, labels: Labels | None) -> Metric | Metrics:
    if isinstance(given, list | tuple) and given:
        for metric in given:
            require_metric(metric)
        named = {name_of(metric): metric for metric in given}
        if len(named) < len(given):
            raise ValueError(
                "Two of the metrics have one name; pass a dict, with names of your own."
            )
        given = named
    if isinstance(given, Mapping) and given:
        return Metrics({str(name): read_metric(metric, labels) for name, metric in given.items()})
    return read_metric(given, labels)


def name_of(metric: Metric) -> str:
    name = getattr(metric.formula, "__name__", "score")
    options = [f"{option}={describe(value)}" for option, value in metric.options]
    options += [] if metric.loss is None else [describe(metric.loss)]
    return f"{name}({', '.join(options)})" if options else name


def require_metric(metric: Any) -> None:
    if not isinstance(metric, Metric):
        raise TypeError(
            "metric must be one of jaxsl.metrics, or metrics.metric(f, needs=, "
            f"greater_is_better=), not {metric!r}."
        )


def require_ranking(metric: Metric) -> None:
    if metric.greater_is_better is None:
        raise TypeError(f"{metric} cannot rank models; use one that gives a number.")
