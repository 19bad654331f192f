"""What the wrappers share: K classes reduced to two-class members by a code matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, Solution, Task, require_model
from jaxsl.core.pytree import FINITE, Pytree, along, static
from jaxsl.core.status import Info, Status, first_status
from jaxsl.models import codes
from jaxsl.models.members import Bases, as_scores, map_members, member_of, stacked
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import safe_divide

_WORST_FIRST = (
    Status.INVALID_INPUT,
    Status.NONFINITE,
    Status.SEPARATED,
    Status.STALLED,
    Status.MAX_ITER,
    Status.UNCHECKED,
)


class ReductionParams(Pytree):
    """What the two-class members of `OneVsRest`, `OneVsOne` or `OutputCode` learned.

    Attributes:
        members: the base's parameters with a first axis over the members, or for a list of bases,
            a tuple of each one's.
        present: (K,) ones, and zeros for the classes that had no rows, which score -inf. With many
            labels a row, it is -1 for one that every row had.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.OneVsRest(sl.LinearRegression())
        >>> sl.fit(model, [[0], [1], [2], [3]], ["a", "b", "b", "c"]).params.members.coef.shape
        (3, 1)
    """

    members: Any = along(is_stack=True)
    present: Array
    _code: codes.Code = static()

    @property
    def code(self) -> np.ndarray:
        """(K, members): the side of each class, +1 or -1, or 0 where a member does not see it."""
        return np.array(self._code, np.int8)

    @property
    def min_distance(self) -> int:
        """The least distance s between codewords. Votes correct `(s - 1) // 2` wrong members."""
        return codes.min_distance(self.code)


class Reduction(Model):
    """Fit `base` once for each column of a code, and decode the members' scores into K.

    A class with no rows scores -inf, and a member that it leaves one-sided is SEPARATED and has no
    say.
    """

    base: Bases = along()

    def __post_init__(self) -> None:
        require_model(self.base, "base")

    def code_for(self, n_classes: int) -> np.ndarray:
        raise NotImplementedError

    def decode(self, scores: Array, code: Array) -> Array:
        """The (n, K) class scores, from the members' (n, members)."""
        raise NotImplementedError

    def member_offsets(self, data: Dataset) -> Array | None:
        """(members, n), or None."""
        if data.offset is not None:
            raise TypeError(f"{type(self).__name__} takes no offset; use OneVsRest.")
        return None

    @property
    def task(self) -> Task:
        return Task.MULTICLASS

    @property
    def bases(self) -> tuple[Model, ...]:
        return self.base if isinstance(self.base, tuple) else (self.base,)

    @property
    def takes_sparse(self) -> bool:
        return all(base.takes_sparse for base in self.bases)

    @property
    def formula(self) -> Any:
        formulas = {base.formula and base.formula.formula for base in self.bases}
        if len(formulas) > 1:
            raise TypeError("A wrapper's members read X together, so they must share one formula.")
        return self.bases[0].formula

    @property
    def imputer(self) -> Any:
        return self.bases[0].imputer if all(base.imputer for base in self.bases) else None

    @property
    def blanks_noise(self) -> bool:
        return all(base.blanks_noise for base in self.bases)

    def arrange(self, X: Any) -> Any:
        for base in self.bases:
            X = base.arrange(X)
        return X

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        for base in self.bases:
            base.check_rows(X, required)

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        assert info.members is not None
        member = int(np.argmax(np.asarray(info.members.status) == Status.INVALID_INPUT))
        own_info = member_of(info.members, member)
        if isinstance(self.base, tuple):
            base = self.base[member]
            own_state = state[member]
        else:
            base = self.base
            own_state = member_of(state, member)
        labels = np.array(classes, object)
        code = self.code_for(len(classes or ()))[:, member]
        sides = [labels[code == side].tolist() for side in (-1, 1)]
        return base.explain_invalid(own_state, own_info, [s if s[1:] else s[0] for s in sides])

    def explain_stop(self, status: Status) -> str | None:
        reasons = {base.explain_stop(status) for base in self.bases}
        return reasons.pop() if len(reasons) == 1 else None

    @property
    def penalises_levels(self) -> bool:
        return any(base.penalises_levels for base in self.bases)

    @property
    def lacks_intercept(self) -> bool:
        return any(base.lacks_intercept for base in self.bases)

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        is_stacked = not isinstance(self.base, tuple)
        return self.bases[0].padded_rows(n_rows, n_columns, cost) if is_stacked else None

    def padded_columns(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        return self.bases[0].padded_columns(n_rows, n_columns, cost)

    @property
    def pads_queries(self) -> bool:
        return all(base.pads_queries for base in self.bases)

    def init_params(self, data: Dataset, key: Array | None) -> ReductionParams:
        members = self._map(lambda base, rows, _, key: base.init_params(rows, key), data, None, key)
        return self._params(members, data)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        starts = None if init is None else self._members_of(init, data)
        solved = self._map(lambda base, *arguments: base.fit(*arguments), data, starts, key)
        if not isinstance(solved, Solution):
            learned, infos, states = zip(*solved, strict=True)
            common = [info.replace(history=None, rank=None, members=None) for info in infos]
            solved = Solution(learned, stacked(common), states)
        params = self._params(solved.params, data)
        one_sided = ~self._has_say(params.code, params.present)
        status = first_status((one_sided, Status.SEPARATED), otherwise=solved.info.status)
        return Solution(params, _overall(solved.info.replace(status=status)), solved.state)

    def apply(self, params: ReductionParams, X: Columns) -> Array:
        return self.apply_fitted(params, None, X)

    def apply_fitted(self, params: ReductionParams, state: Any, X: Columns) -> Array:
        def score(base: Model, _: None, params: Any, state: Any) -> Array:
            return as_scores(base.apply_fitted(params, state, X))

        _require_params(params)
        self._check_memory(X, params.code, "pass the rows in batches")
        scores = self._gathered(map_members(score, self.base, None, params.members, state)).T
        has_say = self._has_say(params.code, params.present)[None]
        code = jnp.asarray(params.code, scores.dtype)
        decoded = self.decode(jnp.where(has_say, scores, 0), code)
        certain = jnp.where(params.present == 0, -jnp.inf, jnp.inf).astype(decoded.dtype)
        return jnp.where(params.present[None] <= 0, certain[None], decoded)

    def objective(self, params: ReductionParams, data: Dataset) -> Array:
        """The sum of the members' objectives."""
        members = self._members_of(params, data)
        values = self._map(lambda base, rows, p, _: base.objective(p, rows), data, members, None)
        return self._gathered(values).sum()

    def _map(self, function: Any, data: Dataset, params: Any, key: Array | None) -> Any:
        """`function(base, its data, its params, its key)` for each member. All of them share X."""
        code = self.code_for(data.n_classes or 0)
        self._check_memory(data.X, code, "use fewer rows or classes, or LDA")
        # A member with one side empty has nothing to learn, and some bases would fail on it.
        usable = self._has_say(code, _present(data))
        sides = jnp.where(usable[:, None], code.T, jnp.asarray(code.T)[usable.argmax()][None])
        keys = None if key is None else jax.random.split(key, len(sides))

        def on_member(base: Model, own: Any, params: Any) -> Any:
            side, offset, key = own
            rows = _member_data(base, data.replace(offset=offset), side, sees_all=code.all())
            return function(base, rows, params, key)

        return map_members(on_member, self.base, (sides, self.member_offsets(data), keys), params)

    def _has_say(self, code: np.ndarray, present: Array) -> Array:
        """Which members have rows on both sides."""
        counts = ~(lax.stop_gradient(present) <= 0)
        if self.has_many_labels:
            return counts
        return (counts[:, None] & (code > 0)).any(axis=0) & (counts[:, None] & (code < 0)).any(0)

    def _check_memory(self, X: Columns, code: np.ndarray, remedy: str) -> None:
        work = f"{type(self).__name__} would hold {{}} numbers, one for each row and member"
        check_row_memory(work, (X.shape[0], code.shape[1]), X, remedy, copies=3)

    def _gathered(self, results: Any) -> Array:
        return jnp.stack(results) if isinstance(self.base, tuple) else results

    def _params(self, members: Any, data: Dataset) -> ReductionParams:
        code = codes.frozen(self.code_for(data.n_classes or 0))
        return ReductionParams(members, _present(data), code)

    def _members_of(self, params: Any, data: Dataset) -> Any:
        _require_params(params)
        if not np.array_equal(params.code, self.code_for(data.n_classes or 0)):
            raise ValueError("These parameters are for another wrapper, code or number of classes.")
        return params.members


def agreement(scores: Array, code: Array) -> Array:
    """How many members side with each class, less how many side against it, with ties broken.

    The summed margins break them. They are scaled to under half a vote whatever their units, so
    that they neither vanish in rounding nor saturate.
    """
    limit = jnp.finfo(scores.dtype).max / (2 * code.shape[1])
    margins = scores.clip(-limit, limit) @ code.T
    largest = jnp.abs(margins).max(axis=1, keepdims=True)
    return jnp.sign(scores) @ code.T + 0.4 * safe_divide(margins, largest)


def _member_data(base: Model, data: Dataset, sides: Array, sees_all: np.bool_) -> Dataset:
    side = sides[data.y] if data.y.ndim == 1 else 2 * data.y[:, sides.argmax()] - 1
    dtype = data.X.dtype
    if not sees_all:
        weight = data.row_weights
        data = data.replace(weight=jnp.where(side == 0, 0, weight))
    if base.task is Task.REGRESSION:
        if base.support is not FINITE:
            raise TypeError(
                "A regression as base is fitted to -1 and +1, but this one's y must be "
                f"{base.support.description}; use a classifier."
            )
        return data.replace(y=side.astype(dtype), n_classes=None)
    return data.replace(y=(side > 0).astype(jnp.int32), n_classes=2)


def _present(data: Dataset) -> Array:
    live = jnp.ones(len(data.y), bool) if data.weight is None else data.weight > 0
    if data.y.ndim > 1:
        some, others = (jnp.any(live[:, None] & (data.y == side), axis=0) for side in (1, 0))
        return jnp.where(others, some, -1).astype(data.X.dtype)
    return jnp.zeros(data.n_classes, bool).at[data.y].max(live).astype(data.X.dtype)


def _overall(members: Info) -> Info:
    cases = (((members.status == status.value).any(), status) for status in _WORST_FIRST)
    return Info(
        first_status(*cases, otherwise=Status.CONVERGED),
        n_iter=members.n_iter.max(),
        objective=members.objective.sum(),
        optimality=members.optimality.max(),
        members=members,
    )


def _require_params(params: Any) -> None:
    if not isinstance(params, ReductionParams):
        raise TypeError(
            "A wrapper's parameters come from its fit or from init_params, and these are "
            f"{type(params).__name__}."
        )
