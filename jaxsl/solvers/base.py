"""What a solver is, and the loop that every iterative one runs in."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import NON_NEGATIVE, Pytree, number, require_count, require_instance, static
from jaxsl.core.status import RUNNING, History, Info, Status, first_status
from jaxsl.runtime.batching import any_entry, select
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.function import FunctionProblem

# Below this many columns, reducing a wide problem saves less than it costs to compile.
WIDE_COLUMNS = 256


class Run(Pytree):
    """Where a solver stands. `state` is the solver's own."""

    x: Array
    value: Array
    optimality: Array
    status: Array
    n_iter: Array
    history: History | None
    state: Any = None

    @classmethod
    def start(cls, x: Array, value: Array, max_iter: int, keep_history: bool) -> Self:
        status = first_status((~jnp.isfinite(value), Status.NONFINITE))
        history = first_history(x, value, max_iter) if keep_history else None
        return cls(x, value, jnp.full_like(value, jnp.inf), status, jnp.int32(0), history)

    @property
    def running(self) -> Array:
        return self.status == RUNNING.value

    def report(self, rank: Array | None = None) -> Info:
        def pad(rows: Array, last: Array) -> Array:
            taken = jnp.arange(len(rows), dtype=jnp.int32) < self.n_iter
            return jnp.where(jnp.expand_dims(taken, range(1, rows.ndim)), rows, last[None])

        history = self.history and jax.tree.map(pad, self.history, History(self.x, self.value))
        return Info(self.status, self.n_iter, self.value, self.optimality, history, rank)


def first_history(x: Array, value: Array, max_iter: int) -> History:
    rows = max_iter + 1
    work = "The history would hold {} parameters"
    check_memory(work, (rows, x.size), x.dtype, "lower max_iter", copies=2, varies_with=value)
    return History(jnp.broadcast_to(x, (rows, *x.shape)), jnp.full(rows, value))


class Report(Info):
    """With what rounding took off x, where a solver found it in more precision than X has."""

    remainder: Any = None

    @classmethod
    def of(cls, x: Array, info: Info) -> "Report":
        return info if isinstance(info, cls) else cls(**vars(info), remainder=jnp.zeros_like(x))

    @classmethod
    def rounded(cls, x: Array, info: Info, dtype: Any) -> tuple[Array, "Report"]:
        # A compiler may drop a cast down and up again, but not this.
        leading = lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        return leading, cls(**vars(info), remainder=x - leading)

    def plain(self) -> Info:
        return Info(**{name: part for name, part in vars(self).items() if name != "remainder"})


class Layout(NamedTuple):
    """Maps between the array that a solver steps and the parameters as the user knows them."""

    to_tree: Callable[[Array], Any]
    to_array: Callable[[Any], Array]


class Solver(Pytree):
    """A way to minimise a function of a vector, or a loss on linear scores."""

    # Whether it steps in the user's own coordinates, and whether it promises only the minimiser.
    steps_as_given: ClassVar[bool] = False
    is_automatic: ClassVar[bool] = False

    @property
    def runs_epochs(self) -> bool:
        return False

    def seeing(self, layout: Layout) -> "Solver":
        """The solver for parameters of this layout, which matters to few."""
        return self

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        raise TypeError(f"{type(self).__name__} serves linear models alone; use Auto or LBFGS.")

    def solve_linear(self, problem: Any, start: Array | None) -> tuple[Array, Info]:
        """For the solvers that use the structure of a `LinearProblem`."""
        raise NotImplementedError


class Iterative(Solver):
    """A solver that steps until its measure of optimality is at most `tol`.

    A `tol` of None suits the precision of the data.
    """

    _: KW_ONLY
    max_iter: int = static(default=1000)
    tol: ArrayLike | None = number(NON_NEGATIVE, default=None)
    history: bool = static(default=False)

    def __post_init__(self) -> None:
        require_count("max_iter", self.max_iter, least=0)

    def tolerance(self, default: float) -> ArrayLike:
        return default if self.tol is None else self.tol

    def begin(self, x: Array, value: Array) -> Run:
        return Run.start(x, value, self.max_iter, self.history)


def iterate(step: Callable[[Run, Array], Run], run: Run, max_iter: ArrayLike) -> Run:
    """Call `step(run, active)` until the run has a verdict or has taken `max_iter` steps.

    In a batch, entries that have finished are stepped too and the result is dropped; `active`
    lets a step keep them from prolonging its own loops.
    """

    def is_active(run: Run) -> Array:
        return run.running & (run.n_iter < max_iter)

    def stepped(run: Run) -> Run:
        return step(run, is_active(run)).replace(n_iter=run.n_iter + 1)

    if run.history is None:
        return lax.while_loop(is_active, stepped, run)

    def advance(whole: Run) -> Run:
        run = whole.replace(history=None)  # Selecting between two histories would copy them.
        run = select(is_active(run), stepped(run), run)
        latest = History(run.x, run.value)
        record = jax.tree.map(lambda rows, row: rows.at[run.n_iter].set(row), whole.history, latest)
        return run.replace(history=record)

    return lax.while_loop(lambda run: any_entry(is_active(run)), advance, run)


def gradient_tolerance(like: Array) -> float:
    """About a hundred roundings in float32, and nine digits in float64."""
    return 1e-9 if like.dtype == jnp.float64 else 1e-5


def score_tolerance(solver: Iterative, like: Any) -> ArrayLike:
    """A Newton step that moves the scores this little leaves an error that is only rounding."""
    return solver.tolerance(epsilon(like) ** 0.5)


def require_solver(solver: Any) -> None:
    if solver is not None:
        examples = "such as LBFGS() or Optax(optax.adam, learning_rate=0.1)"
        require_instance("solver", solver, Solver, f"None or one of jaxsl.solvers, {examples}")
