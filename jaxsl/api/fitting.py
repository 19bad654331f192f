"""Fitting a model, and minimising a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxsl.api.causes import has_fixed_steps, warn_of_trouble
from jaxsl.api.outcome import (
    mark_invalid,
    raise_if_invalid,
    warn_of_divergence,
    warn_unless_converged,
)
from jaxsl.api.padding import training_padding
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.modules import wrapped
from jaxsl.core.padding import on_device
from jaxsl.core.status import Info, Status, any_wants_fallback
from jaxsl.inputs.arrays import as_numbers, working_dtype
from jaxsl.inputs.fittable import fittable
from jaxsl.inputs.hyperparameters import checked, in_domain
from jaxsl.inputs.parameters import read_params
from jaxsl.inputs.training import Prepared, prepare_inputs
from jaxsl.runtime.compiling import Padded, compiled, compiled_with
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.tracing import is_eager, is_traced
from jaxsl.solvers.base import Solver, require_solver
from jaxsl.solvers.dispatch import minimize_tree


def fit(
    model: Model,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    init: Any = None,
    key: Array | None = None,
) -> Fit:
    """Fit a model to data.

    This is a pure function, so `jit`, `vmap` and `grad` apply to it. Under `vmap` it gives a batch
    of fits, which the prediction functions take whole.

    Bad input raises, and a fit that does not converge warns. Traced values allow neither, so under
    a transform read `result.info.status`, or call `check` on the result afterwards. Bad traced
    input gives `INVALID_INPUT` and NaN parameters, for that entry of a batch alone.

    Args:
        model: what to fit, such as `LogisticRegression(l2=1e-3)`.
        X: (n, d) numbers, as an array or a data frame, or for a linear model a SciPy sparse matrix.
            A frame's text columns become indicators. The fit has X's precision, which is float32
            unless JAX's x64 is on.
        y: (n,) labels, or (n,) or (n, K) responses. Labels are any values that sort, and the later
            of two is positive. For the `Softmax` loss y may be (n, K) probabilities, and for
            `OneVsRest` (n, K) of 0 and 1, with many labels a row.
        sample_weight: (n,) repeat counts. A row of weight zero is deleted, whatever it holds. In
            k-NN a positive weight multiplies the row's vote instead.
        offset: a known part of the score: a number, (n,) or (n, K). A fit that has one needs one to
            predict.
        classes: every label, where y may lack some. A K-class model needs it if y is traced.
        init: parameters, or an earlier `Fit`, to start from.
        key: the source of any randomness in the model, from `jax.random.key`.

    Returns:
        A `Fit`, with what was learned in `params` and the solver's report in `info`.

    Raises:
        ValueError: if shapes disagree, or if concrete input has NaN or inf in a row that counts, a
            bad label, only one class, or a weight or hyperparameter out of range.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> sl.predict(result, [[0], [1]]).tolist()
        ['no', 'yes']

        Three ridge penalties at once:

        >>> def ridge(l2):
        ...     return sl.fit(sl.LinearRegression(l2=l2), [[0], [1], [2]], [1, 3, 5])
        >>> path = jax.vmap(ridge)(np.array([0.0, 1.0, 2.0]))
        >>> print(np.array(path.params.coef)[:, 0].round(2))
        [2.  0.8 0.5]
    """
    prepared = prepare_inputs(model, X, y, sample_weight, offset, classes)
    if init is not None:
        params = init.params if isinstance(init, Fit) else init
        init = read_params("init", wrapped(params), prepared.data.X.dtype)
    result = fit_prepared(prepared, init, key)
    raise_if_invalid(result)
    warn_of_trouble(result, prepared.data, init, key)
    return result


def fit_prepared(prepared: Prepared, init: Any, key: Array | None) -> Fit:
    model, data, labels, schema = prepared
    model = model.for_y(data.y)
    data = fittable(model, data)
    with for_one_eager_fit(is_eager()):
        outcome = fallbacks_on_demand(_fit, model, data, init, key)
    held, origin, (params, state), info = outcome
    used_weights = data.weight is not None
    used_offset = data.offset is not None
    return Fit(held, params, info, schema, labels, state, origin, used_weights, used_offset)


def _pad_fit(model: Model, data: Dataset, init: Any, key: Array | None) -> Padded | None:
    padding = training_padding(model, data)
    if padding is None:
        return None

    def unpad(outcome: Any) -> Any:
        (_, _, (params, state), info), is_wanted = outcome
        learned = model.padded_solution(params, state, -padding)
        return on_device((model, data.X.origin, learned, (-padding).of_info(info))), is_wanted

    start = None if init is None else model.padded_solution(init, None, padding)[0]
    return Padded((model.padded(padding), padding.of_dataset(data), start, key), unpad)


@compiled_with(pad=_pad_fit)
def _fit(model: Model, data: Dataset, init: Any, key: Array | None) -> tuple[Any, Array]:
    # Data that the user's own jit closes over would be constant-folded, for seconds.
    solution = model.fit(jax.tree.map(lax.optimization_barrier, data), init, key)
    learned, info = mark_invalid(data.valid, (solution.params, solution.state), solution.info)
    is_wanted = any_wants_fallback(data.valid, info.status, learned)
    return (model, data.X.origin, learned, info), is_wanted


def minimize(
    fun: Callable[..., Any], init: Any, *, args: tuple[Any, ...] = (), solver: Solver | None = None
) -> tuple[Any, Info]:
    """Find a local minimum of `fun(params, *args)` over a pytree like `init`.

    `fun` is compiled once for each shape of `init` and `args`, which are traced. Derivatives pass
    through the answer by the implicit rule, not through the solver's steps, and are NaN unless it
    converged.

    Args:
        fun: a smooth, traceable function that returns one number. JAX supplies its derivatives.
        init: where to start: any pytree of numbers.
        args: a tuple of further arguments to `fun`, such as the data.
        solver: one of `jaxsl.solvers`; None is `Auto()`.

    Returns:
        The pair `(params, info)`, of the minimiser, shaped like `init`, and the solver's `Info`.

    Examples:
        >>> import jaxsl as sl
        >>> def miss(params, goal):
        ...     return (params["x"] - goal) ** 2
        >>> best, info = sl.minimize(miss, {"x": 0.0}, args=(3.0,))
        >>> print(f"{best['x']:.3f}", info.converged)
        3.000 True
    """
    require_solver(solver)
    if not callable(fun):
        raise TypeError(f"fun must be a function fun(params, *args), not {fun!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (X, y), not {type(args).__name__}.")
    dtypes = [working_dtype(as_numbers("init", leaf)) for leaf in jax.tree.leaves(init)]
    dtype = np.result_type(np.float32, *dtypes)
    init = read_params("init", init, dtype)
    params, info = _minimize(Partial(fun), init, args, checked(solver, dtype))
    ran_out = not is_traced(info) and int(info.status) == Status.MAX_ITER
    if ran_out and has_fixed_steps(solver) and info.objective > fun(init, *args):
        warn_of_divergence()
    else:
        warn_unless_converged(info)
    return params, info


@compiled
def _minimize(fun: Partial, init: Any, args: Any, solver: Solver | None) -> tuple[Any, Info]:
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(init)]
    valid = jnp.stack([in_domain(solver), *finite]).all()
    return mark_invalid(valid, *minimize_tree(lambda p: fun(p, *args), init, solver, valid))
