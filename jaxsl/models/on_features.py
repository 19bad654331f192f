"""What the models that fit another model to features of X have in common."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from jax import Array

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import Domain, Pytree
from jaxsl.core.status import Info, Status


class OuterParams(Pytree):
    """The attributes of the inner `model`'s parameters are attributes of these too."""

    if TYPE_CHECKING:  # Subclasses declare the field, in the order of their own signatures.

        @property
        def model(self) -> Any: ...

    @property
    def coef(self) -> Array:
        """The inner model's coefficients, on the features that it sees."""
        return self.model.coef

    @property
    def intercept(self) -> Array:
        """The inner model's intercept."""
        return self.model.intercept

    def __getattr__(self, name: str) -> Any:
        """Whatever else the model's own parameters have, such as `alpha` or `cutpoints`."""
        if name.startswith("_") or "model" not in vars(self):
            raise AttributeError(name)
        return getattr(self.model, name)


class OnFeatures(Model):
    """The inner `model` says what y is and what a score means."""

    is_pipeline: ClassVar[bool] = False

    if TYPE_CHECKING:

        @property
        def model(self) -> Model: ...

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def support(self) -> Domain:
        return self.model.support

    @property
    def table_support(self) -> Domain | None:
        return self.model.table_support

    @property
    def has_many_labels(self) -> bool:
        return self.model.has_many_labels

    def for_y(self, y: Array) -> Self:
        inner = self.model.for_y(y)
        return self if inner is self.model else self.replace(model=inner)

    @property
    def shifts_with_y(self) -> bool:
        return self.model.shifts_with_y

    @property
    def orders_classes(self) -> bool:
        return self.model.orders_classes

    @property
    def penalises_levels(self) -> bool:
        return self.model.penalises_levels

    @property
    def penalised_terms(self) -> set[str] | None:
        return self.model.penalised_terms

    @property
    def reads_terms(self) -> bool:
        return self.model.reads_terms

    @property
    def estimates_variances(self) -> bool:
        return self.model.estimates_variances

    def as_fitted(self, state: Any) -> Self:
        inner = self.model.as_fitted(state)
        return self if inner is self.model else self.replace(model=inner)

    @property
    def lacks_intercept(self) -> bool:
        return self.model.lacks_intercept

    def arrange_offset(self, offset: Any) -> Any:
        return self.model.arrange_offset(offset)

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


def behind_features(model: Model) -> Model:
    """The model that gives the scores, inside any pipelines and kernel machines."""
    return behind_features(model.model) if isinstance(model, OnFeatures) else model


def innermost(model: Model) -> Model:
    """The model inside any pipelines."""
    return innermost(model.model) if isinstance(model, OnFeatures) and model.is_pipeline else model
