"""What a model can do, read from its structure.

scikit-learn asks before it fits, and lets `model` be anything until then, so none of these raises.
"""

from typing import Any

import numpy as np

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import FINITE
from jaxsl.losses.base import Loss
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.loss_based import LossBased
from jaxsl.models.neighbours import KNN
from jaxsl.models.on_features import behind_features
from jaxsl.models.one_vs_rest import OneVsRest
from jaxsl.models.reduction import Reduction


def has_probabilities(model: Any) -> bool:
    model = behind_features(model)
    if isinstance(model, OneVsRest):
        return all(map(has_probabilities, model.bases))
    if isinstance(model, LossBased):
        return type(model.loss).probabilities is not Loss.probabilities
    return isinstance(model, Model) and type(model).probabilities is not Model.probabilities


def weights_are_repeats(model: Any) -> bool:
    """They are in every model but k-NN, where a weight scales the vote."""
    model = behind_features(model)
    if isinstance(model, Reduction):
        return all(map(weights_are_repeats, model.bases))
    return not isinstance(model, KNN)


def is_binary(model: Any) -> bool:
    return isinstance(model, Model) and model.task is Task.BINARY


def refuses_negative_y(model: Any) -> bool:
    return isinstance(model, Model) and not model.support.contains(np.array(-1.0))


def takes_many_outputs(model: Any) -> bool:
    """Of any real numbers. The user's own function fixes its number of outputs."""
    is_fixed = isinstance(behind_features(model), Differentiable)
    return isinstance(model, Model) and model.support is FINITE and not is_fixed


def takes_sparse(model: Any) -> bool:
    return isinstance(model, Model) and model.takes_sparse
