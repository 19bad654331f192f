"""What the models that minimise a loss have in common."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset, add_offset
from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import PROBABILITIES, Domain
from jaxsl.losses.base import Loss, as_loss, mean_loss
from jaxsl.losses.unknowns import unknowns
from jaxsl.runtime.tracing import is_traced
from jaxsl.solvers.base import Solver, require_solver


class LossBased(Model):
    """A model whose `loss` says what y is and what a score means."""

    if TYPE_CHECKING:  # Subclasses declare the fields, in the order of their own signatures.

        @property
        def loss(self) -> Loss: ...

        @property
        def solver(self) -> Solver | None: ...

    def __post_init__(self) -> None:
        vars(self)["loss"] = as_loss(self.loss)
        require_solver(self.solver)

    @property
    def task(self) -> Task:
        return self.loss.task

    @property
    def support(self) -> Domain:
        return self.loss.support

    @property
    def table_support(self) -> Domain | None:
        return PROBABILITIES if getattr(self.loss, "takes_probabilities", False) else None

    def mean(self, scores: Array) -> Array:
        return self.loss.mean(scores)

    def probabilities(self, scores: Array) -> Array:
        return jax.vmap(self.loss.probabilities)(scores)

    def log_probabilities(self, scores: Array) -> Array:
        return jax.vmap(self.loss.log_probabilities)(scores)

    def score_shape(self, data: Dataset) -> tuple[int, ...]:
        """The shape of one row's score."""
        if self.task is Task.MULTICLASS:
            return (data.n_classes or 0,)
        if data.y.ndim > 1 and (self.loss.score_names or unknowns(self.loss)):
            name = type(self.loss).__name__
            raise ValueError(f"This {name} takes one response; vmap over the columns of y.")
        return (len(self.loss.score_names),) if self.loss.score_names else data.y.shape[1:]

    def arrange_offset(self, offset: Any) -> Any:
        if not self.loss.score_names or offset.ndim > 1:
            return offset
        others = len(self.loss.score_names) - 1
        return (jnp if is_traced(offset) else np).pad(offset[:, None], ((0, 0), (0, others)))

    def target(self, data: Dataset) -> Array:
        return self.loss.target(data.y, data.X.dtype)

    def mean_loss(self, scores: Array, data: Dataset) -> Array:
        return mean_loss(
            self.loss, add_offset(scores, data.offset), self.target(data), data.normalised_weights
        )


def missing_class_hint(score_shape: tuple[int, ...], data: Dataset) -> str:
    """For a message about scores that are for more classes than y shows."""
    if data.n_classes is None or not score_shape or score_shape[0] <= data.n_classes:
        return ""
    return f" y has {data.n_classes} classes; if it lacks some, as a minibatch may, pass classes=."
