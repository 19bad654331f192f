"""Ranges of hyperparameters that include their ends."""

from jaxsl.core.pytree import Domain

UNIT_INTERVAL = Domain("from 0 to 1", lambda value: (value >= 0) & (value <= 1))
AT_LEAST_ONE = Domain("at least 1", lambda value: value >= 1)
PROBABILITIES = Domain(
    "probabilities that sum to 1", lambda value: (value >= 0) & (abs(value.sum() - 1) < 0.01)
)
