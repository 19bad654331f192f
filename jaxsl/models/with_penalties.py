"""What a model's `l2`, `l1` and `penalty` say of how its columns are read."""

from typing import Any

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import may_be_positive
from jaxsl.penalties.base import Features, Penalty, parts_of
from jaxsl.penalties.evidence import is_chosen
from jaxsl.penalties.separable import ElasticNet, Lasso, Ridge, Separable


class Penalised:
    """A model that has those three fields."""

    l2: Any
    l1: Any
    penalty: Any

    @property
    def reads_terms(self) -> bool:
        is_named = isinstance(self.l2, dict) or isinstance(self.l1, dict)
        return is_named or self.penalty is not None or self.estimates_variances

    @property
    def estimates_variances(self) -> bool:
        return is_chosen(self.l2)

    @property
    def penalises_levels(self) -> bool:
        return bool(self._strengths())

    @property
    def penalised_terms(self) -> set[str] | None:
        strengths = self._strengths()
        if not all(isinstance(each, dict) for each in strengths):
            return None
        return {term for each in strengths for term, own in each.items() if may_be_positive(own)}

    def features(self, data: Dataset) -> Features:
        return Features(data.X.shape[1], data.X.dtype, data.terms)

    def penalties_for(self, data: Dataset) -> tuple[Penalty, ...]:
        return tuple(each.for_features(self.features(data)) for each in parts_of(self.penalty))

    def separable(self, data: Dataset) -> Separable:
        """The whole penalty. It refuses any other kind, so that no caller can overlook one."""
        self.require_separable("This")
        features = self.features(data)
        ridge = Ridge(features.spread("l2", self.l2))
        if self.l1 is None:
            return ridge
        return ElasticNet(ridge, Lasso(features.spread("l1", self.l1)))

    def require_separable(self, what: str) -> None:
        if self.penalty is not None or self.estimates_variances:
            raise TypeError(f'{what} takes numbers for l2 and l1, and no penalty= or "evidence".')

    def _strengths(self) -> list[Any]:
        others = (each for each in parts_of(self.penalty) if each.penalises_levels)
        own = (each for each in (self.l2, self.l1) if may_be_positive(each))
        return [*own, *(getattr(each, "strength", None) for each in others)]
