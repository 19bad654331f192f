"""The training rows, as the models that predict from them keep them."""

from typing import Self

from jax import Array

from jaxsl.core.dataset import Columns, Dataset, replace_rows
from jaxsl.core.pytree import Axis, Pytree, along
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.tracing import is_open


class Memory(Pytree):
    """Rows, their responses or positions in the classes, and their weights. All are finite."""

    X: Columns = along()
    y: Array = along(Axis.ROWS)
    weight: Array = along(Axis.ROWS, fill=0)

    @classmethod
    def of(cls, data: Dataset) -> Self:
        if (weight := data.weight) is None:
            return cls(data.X, data.y, data.row_weights)
        work = "This model would copy all {} of X"
        check_row_memory(work, data.X.shape, data.X.values, "use fewer rows", varies_with=weight)
        y = replace_rows(weight == 0, data.y, weight)
        return cls(data.X.without_deleted_rows(weight), y, weight)

    @property
    def _n_kept(self) -> int:
        return self.weight.shape[-1]

    def relative(self, queries: Columns) -> Array:
        """Queries measured from the same origin as `X.values`."""
        if queries.shape[1:] != self.X.shape[1:]:
            raise ValueError(
                f"X has rows of shape {queries.shape[1:]}, but the stored rows have "
                f"{self.X.shape[1:]}."
            )
        return queries.values + (queries.origin - self.X.origin)[None]


def require_fixed_rows(X: Columns) -> None:
    if is_open(X.shape[0]):
        raise TypeError(
            "A search of the training rows is cut into tiles of queries, so it needs to know their "
            "number. Export it for a fixed number of rows."
        )
