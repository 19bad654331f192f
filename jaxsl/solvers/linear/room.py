"""The memory that a linear problem takes when it has many classes or outputs."""

from jaxsl.losses.regression import Squared
from jaxsl.runtime.limits import require_room, require_row_room
from jaxsl.solvers.linear.problem import LinearProblem

_REMEDY = "use fewer classes or outputs, or LDA"


def with_room(problem: LinearProblem) -> LinearProblem:
    """The problem, read in blocks short enough for each row to have a (K, K) curvature."""
    design, n_outputs = problem.design, problem.rows.n_outputs
    if n_outputs == 1:
        return problem
    if type(problem.rows.loss) is not Squared:
        work, shape = "The fit would hold {} scores", (design.n_rows, n_outputs)
        require_row_room(work, shape, design.values, _REMEDY, copies=3)
        work, shape = "Each row would have a {} curvature", (n_outputs, n_outputs)
        require_room(work, shape, design.dtype, _REMEDY, copies=2)
    return problem.replace(design=design.replace(row_scratch=n_outputs**2))


def require_block_room(problem: LinearProblem) -> None:
    """For a Hessian in blocks, one for each output."""
    n_columns, n_outputs = problem.shape
    work, shape = "The fit would hold {} Hessians", (n_outputs, n_columns, n_columns)
    require_room(work, shape, problem.design.dtype, "use solver=LBFGS(), or LDA", copies=2)
