"""Transforms, and then any model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, Solution, Task, require_model
from jaxsl.core.padding import Padding
from jaxsl.core.pytree import Domain, Pytree
from jaxsl.core.status import Info, Status, first_status
from jaxsl.features.base import Transform
from jaxsl.runtime.precision import nan_unless


class PipelineParams(Pytree):
    """What each transform learned, and the parameters of the model on the last one's columns."""

    transforms: tuple[Any, ...]
    model: Any

    @property
    def coef(self) -> Array:
        return self.model.coef

    @property
    def intercept(self) -> Array:
        return self.model.intercept


class Pipeline(Model):
    """Fit `model` to the columns that `transforms`, from `jaxsl.features`, make of X in turn."""

    transforms: Sequence[Transform]
    model: Model

    def __post_init__(self) -> None:
        given = self.transforms
        transforms = tuple(given) if isinstance(given, Sequence) else (given,)
        if strangers := [step for step in transforms if not isinstance(step, Transform)]:
            raise TypeError(
                "transforms must be instances from jaxsl.features, such as [Standardize()], not "
                f"{strangers[0]!r}."
            )
        require_model(self.model)
        vars(self)["transforms"] = transforms

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def support(self) -> Domain:
        return self.model.support

    @property
    def shifts_with_y(self) -> bool:
        return self.model.shifts_with_y

    def padded_shape(self, n_rows: int, n_columns: int, cost: int) -> tuple[int, int] | None:
        width: int | None = n_columns
        for step in self.transforms:
            width = width and step.padded_width(n_rows, width)
        shape = self.model.padded_shape(n_rows, width, cost) if width else None
        return shape and (shape[0], n_columns)

    @property
    def pads_queries(self) -> bool:
        return self.model.pads_queries

    def padded_solution(
        self, params: PipelineParams, state: Any, padding: Padding
    ) -> tuple[PipelineParams, Any]:
        inner, state = self.model.padded_solution(params.model, state, padding)
        return params.replace(model=inner), state

    def init_params(self, data: Dataset, key: Array | None) -> PipelineParams:
        learned, key = self._learn(data, key)
        return PipelineParams(learned, self.model.init_params(self.features(learned, data), key))

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        learned, key = self._learn(data, key)
        features = self.features(learned, data)
        start = init.model if isinstance(init, PipelineParams) else init
        params, info, state = self.model.fit(features, start, key)
        params, state = nan_unless(features.valid, (params, state))
        status = first_status((~features.valid, Status.NONFINITE), otherwise=info.status)
        return Solution(PipelineParams(learned, params), info.replace(status=status), state)

    def apply(self, params: PipelineParams, X: Columns) -> Array:
        return self.model.apply(params.model, self.transform(params.transforms, X))

    def apply_fitted(self, params: PipelineParams, state: Any, X: Columns) -> Array:
        return self.model.apply_fitted(params.model, state, self.transform(params.transforms, X))

    def objective(self, params: PipelineParams, data: Dataset) -> Array:
        features = self.features(params.transforms, data)
        return nan_unless(features.valid, self.model.objective(params.model, features))

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        return self.model.explain_invalid(state, info, classes)

    def explain_stop(self, status: Status) -> str | None:
        return self.model.explain_stop(status)

    def mean(self, scores: Array) -> Array:
        return self.model.mean(scores)

    def decide(self, scores: Array) -> Array:
        return self.model.decide(scores)

    def probabilities(self, scores: Array) -> Array:
        return self.model.probabilities(scores)

    def log_probabilities(self, scores: Array) -> Array:
        return self.model.log_probabilities(scores)

    def transform(self, learned: tuple[Any, ...], X: Columns) -> Columns:
        for step, memory in zip(self.transforms, learned, strict=True):
            X = step.apply(memory, X)
        self.model.arrange(X.values)
        return X

    def features(self, learned: tuple[Any, ...], data: Dataset) -> Dataset:
        """The training rows as the model sees them; not valid if a live row overflows."""
        X = self.transform(learned, data.mask_deleted_rows())
        finite = jnp.isfinite(X.dense()).all(axis=1) | (data.normalised_weights == 0)
        return data.replace(X=X, valid=data.valid & finite.all())

    def _learn(self, data: Dataset, key: Array | None) -> tuple[tuple[Any, ...], Array | None]:
        count = len(self.transforms) + 1
        *keys, model_key = [None] * count if key is None else jax.random.split(key, count)
        learned = []
        for step, step_key in zip(self.transforms, keys, strict=True):
            X = data.mask_deleted_rows()
            learned.append(step.learn(X, data.normalised_weights, step_key))
            data = data.replace(X=step.apply(learned[-1], X))
        return tuple(learned), model_key


def innermost(model: Model) -> Model:
    return innermost(model.model) if isinstance(model, Pipeline) else model
