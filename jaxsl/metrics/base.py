"""What a metric is: a formula that knows what it needs and which way is better."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.labels import Labels
from jaxsl.core.padding import padded
from jaxsl.core.pytree import NON_NEGATIVE, Pytree, static
from jaxsl.inputs.levels import listed
from jaxsl.inputs.scoring import Scored, prepare_scored
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced

_NEEDS = ("labels", "probabilities", "scores", "mean")


class Metric(Pytree):
    """A measure of predictions that knows what it needs and which way is better.

    Every measure in `jaxsl.metrics` is one, and `metric` makes one of your own function. Call it as
    `f(y, prediction, *, sample_weight=None, classes=None, **options)`, or pass it as `metric=` in
    `jaxsl.selection`, which then makes the kind of prediction that it needs.

    The built-in ones can be traced. They ignore a row of zero weight, and are NaN if any other
    row's predicted mean, probability or score is NaN.

    Attributes:
        needs: What `prediction` is: `"labels"`, `"probabilities"`, `"scores"` or a regression's
            `"mean"`.
        greater_is_better: Whether a larger value is a better model. It is None for a result, such
            as a table, that cannot rank models.

    Examples:
        >>> import jaxsl as sl
        >>> sl.metrics.log_loss.needs, sl.metrics.log_loss.greater_is_better
        ('probabilities', False)
    """

    formula: Callable[..., Array] = static()
    needs: str = static()
    greater_is_better: bool | None = static()
    options: tuple[tuple[str, Any], ...] = static(default=())
    # The user's own function takes the public arguments, and a built-in formula takes a Scored.
    is_own: bool = static(default=False)
    loss: Any = None

    def __call__(
        self,
        y: Any,
        prediction: Any,
        *,
        sample_weight: Any = None,
        classes: Any = None,
        **options: Any,
    ) -> Array:
        if self.is_own:
            return self.formula(
                y, prediction, sample_weight=sample_weight, **dict(self.options) | options
            )
        counts_classes = self.formula.__name__ not in ("accuracy", "error_rate")
        scored = prepare_scored(self.needs, y, prediction, sample_weight, classes, counts_classes)
        return _evaluate(
            self.using(**options).for_classes(scored.labels), scored.replace(labels=None)
        )

    def using(self, **options: Any) -> "Metric":
        """The same metric with options filled in, to pass as `metric=`.

        Args:
            **options: The metric's own keyword arguments, such as `average=` or `loss=`.

        Returns:
            A new `Metric`.

        Examples:
            >>> import jaxsl as sl
            >>> macro_recall = sl.metrics.recall.using(average="macro")
            >>> float(macro_recall([0, 0, 1, 1], [0, 1, 1, 1]))
            0.75
        """
        loss = self.loss if self.is_own else options.pop("loss", self.loss)
        return self.replace(
            options=tuple(sorted((dict(self.options) | options).items())), loss=loss
        )

    def for_classes(self, labels: Labels | None) -> "Metric":
        """With any `positive` label as its position among these."""
        positive = dict(self.options).get("positive")
        if positive is None or self.is_own or labels is None:
            return self
        if is_traced(labels):
            raise TypeError(
                "positive= needs to read the classes, so pass classes= that are not traced."
            )
        classes = np.asarray(labels.values).tolist()
        if positive not in classes:
            raise ValueError(
                f"positive must be one of the classes {listed(classes)}, not {positive!r}."
            )
        return self.using(positive=classes.index(positive))

    def evaluate(self, scored: Scored) -> Array:
        """On encoded rows. It is NaN if a row that counts has no usable y or prediction."""
        live = scored.weight > 0
        usable = _is_usable(scored.y) & _is_usable(scored.prediction)
        is_valid = jnp.all((usable | ~live) & NON_NEGATIVE.contains(scored.weight)) & live.any()
        harmless = functools.partial(_replace_unless, usable & live, jnp.argmax(scored.weight))
        scored = scored.map_rows(harmless)
        extra = {} if self.loss is None else {"loss": self.loss}
        return nan_unless(is_valid, self.formula(scored, **dict(self.options), **extra))

    def __repr__(self) -> str:
        return f"Metric({getattr(self.formula, '__name__', self.formula)})"


def metric(function: Callable[..., Array], *, needs: str, greater_is_better: bool) -> Metric:
    """Wrap your own function as a `Metric`, for use in `jaxsl.selection`.

    There it gets every row, with a weight of zero on those that are not held out, so it must use
    the weights. Labels that JAX cannot hold, such as text, come as positions in the sorted classes.

    Args:
        function: A traceable `function(y, prediction, *, sample_weight)`. In a direct call it gets
            the arguments as they are, unchecked, and `sample_weight` may be None.
        needs: What `prediction` is: `"labels"`, `"probabilities"`, `"scores"` or a regression's
            `"mean"`.
        greater_is_better: Whether a search should maximise it.

    Returns:
        A `Metric`.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> def worst_error(y, prediction, *, sample_weight):
        ...     return jnp.where(sample_weight > 0, jnp.abs(y - prediction), 0).max()
        >>> worst = sl.metrics.metric(worst_error, needs="mean", greater_is_better=False)
        >>> y, held_out = jnp.array([1.0, 2.0, 9.0]), jnp.array([1.0, 1.0, 0.0])
        >>> float(worst(y, jnp.zeros(3), sample_weight=held_out))
        2.0
    """
    if needs not in _NEEDS:
        raise ValueError(f"needs must be one of {_NEEDS}, not {needs!r}.")
    return Metric(function, needs, greater_is_better, is_own=True)


def built_in(
    needs: str, *, greater_is_better: bool | None
) -> Callable[[Callable[..., Array]], Metric]:
    def wrap(formula: Callable[..., Array]) -> Metric:
        wrapped = Metric(formula, needs, greater_is_better)
        vars(wrapped)["__doc__"] = formula.__doc__
        return wrapped

    return wrap


@padded(queries=("scored",))
@compiled
def _evaluate(metric: Metric, scored: Scored) -> Array:
    return metric.evaluate(scored)


def _is_usable(rows: Array) -> Array:
    usable = rows >= 0 if rows.dtype.kind == "i" else ~jnp.isnan(rows)
    return usable.reshape(len(rows), -1).all(axis=1)


def _replace_unless(keep: Array, stand_in: Array, rows: Array) -> Array:
    return jnp.where(jnp.expand_dims(keep, range(1, rows.ndim)), rows, rows[stand_in][None])
