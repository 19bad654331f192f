"""Padding a verb's arguments to a few sizes, so that one compiled program serves many.

Each field declares its axes, and each model says how far its data can be padded. A padding row is a
copy of the last one, with a weight of zero. A padding column is zero. All of it is done in NumPy,
because an eager `jnp.pad` or slice would compile for each shape.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import BY_ROW, Along, Axis, Pytree, fields_of
from jaxsl.runtime.buffers import lengthened
from jaxsl.runtime.limits import TooLargeError
from jaxsl.runtime.placement import can_copy, on_device
from jaxsl.runtime.sizes import padded_size
from jaxsl.runtime.tracing import is_eager

F = TypeVar("F", bound=Callable[..., Any])
# The length of each axis that is padded, before and after.
Lengths = dict[Axis | None, tuple[int, int] | None]

# Parameters are copied on every call to be padded, so only small ones are.
_MAX_PADDED_PARAMETERS = 2**18


class _MismatchError(Exception):
    """An array of the user's is not as long as the axis that it is declared along."""


def padded(
    *,
    columns: bool = False,
    queries: tuple[str, ...] = (),
    gives: Any = None,
    unless: Callable[..., Any] = lambda *_: False,
    cost: Callable[..., int] = lambda *_: 1,
) -> Callable[[F], F]:
    """Outside any transform, call a function on padded arguments, and trim its result.

    Args:
        columns: whether they may be padded too.
        queries: the arguments whose rows are to be scored, and are not the training rows.
        gives: an `Along` for plain arrays in the result, in tuples and dicts as they are. With
            `queries`, its rows are theirs, and it begins after the axes of a batch of fits.
        unless: a function of the arguments that forbids padding.
        cost: a function of the arguments that gives the number of fits.
    """

    def decorate(function: Any) -> Any:
        is_query = [name in queries for name in inspect.signature(function).parameters]

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if not is_eager() or unless(*args):
                return function(*args)
            given = list(zip(args, is_query, strict=True))
            others, rows = ([arg for arg, flag in given if flag == kind] for kind in (False, True))
            training, scored = _lengths(others, rows, columns, cost(*args))

            def resized(arg: Any, is_query: bool) -> Any:
                plain = BY_ROW if is_query and not isinstance(arg, Pytree) else None
                return _resized(arg, scored if is_query else training, plain)

            try:
                result = function(*(resized(*pair) for pair in given))
            except (_MismatchError, TooLargeError):
                return function(*args)
            except (TypeError, ValueError):
                jax.eval_shape(lambda: function(*args))  # To raise it with the user's own shapes.
                raise
            back = {
                axis: pair and pair[::-1] for axis, pair in (scored if rows else training).items()
            }
            batch = getattr(args[0], "_batch_ndim", 0)
            return on_device(_resized(result, back, gives, batch))

        return call

    return decorate


def _lengths(others: Any, rows: Any, columns: bool, cost: int) -> tuple[Lengths, Lengths]:
    """For the training rows, which a `Dataset` or else a fit holds, and for the queries."""
    nodes = jax.tree.leaves(others, lambda node: isinstance(node, Fit | Model | Dataset))
    fit = next((node for node in nodes if isinstance(node, Fit)), None)
    data = next((node for node in reversed(nodes) if isinstance(node, Dataset)), None)
    models = [n.model if isinstance(n, Fit) else n for n in nodes if isinstance(n, Fit | Model)]
    first = jax.tree.leaves(rows, lambda node: isinstance(node, Columns))[:1]
    X: Any = first[0] if first else None
    if rows and not (X is not None and _can_pad(X) and all(m.pads_queries for m in models)):
        return {}, {}
    size = _count([n.params if isinstance(n, Fit) else n for n in nodes if n is not data])

    training: Lengths = {}
    if data is not None and _can_pad(data.X):
        is_multiclass = models[0].task is Task.MULTICLASS
        n_scores = (data.n_classes or 1) if is_multiclass else math.prod(data.y.shape[1:])
        columns &= X is None or X.pads_columns
        training = _for_models(models, data.X, data.X.shape[0], cost * n_scores**2, columns)
    elif data is None and fit and size <= _MAX_PADDED_PARAMETERS and can_copy(fit):
        width = max(1, _width(X))
        n_rows = fit._n_kept or max(X.shape[0], width)
        cost = X.shape[0] if fit._n_kept else max(1, size // width)
        training = _for_models(models, X, n_rows, cost, columns)
        if not fit._n_kept:
            training.pop(Axis.ROWS, None)
    if X is None:
        return training, {}
    cost = max(_width(X), size if getattr(X, "pads_columns", False) else 0)
    return training, training | {Axis.ROWS: (X.shape[0], padded_size(X.shape[0], cost))}


def _for_models(models: list[Model], X: Any, n_rows: int, cost: int, columns: bool) -> Lengths:
    width = _width(X)
    wider = models[0].padded_columns(n_rows, width, cost) if columns and X.pads_columns else None
    counts = [model.padded_rows(n_rows, wider or width, cost) for model in models]
    if None in counts:
        return {}
    lengths: Lengths = {Axis.ROWS: (n_rows, max(filter(None, counts)))}
    return lengths | {Axis.COLUMNS: (width, wider) if wider else None}


def _can_pad(X: Any) -> bool:
    return X.shape[0] and getattr(X, "pads_rows", True) and can_copy(X)


def _width(X: Any) -> int:
    """The numbers that are held for each row."""
    return _count(getattr(X, "values", X)) // X.shape[0]


def _count(tree: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree))


def _resized(node: Any, lengths: Lengths, along: Any = None, batch_ndim: int = 0) -> Any:
    if node is None or not lengths:
        return node
    if isinstance(along, Along) and (along.axes or along.counts):
        return jax.tree.map(lambda leaf: _array_resized(leaf, lengths, along, batch_ndim), node)
    if isinstance(node, Pytree):
        return _fields_resized(node, lengths, getattr(node, "_batch_ndim", batch_ndim))
    if type(node) is dict and isinstance(along, dict):
        return {k: _resized(v, lengths, along.get(k), batch_ndim) for k, v in node.items()}
    if isinstance(node, tuple):
        each = itertools.chain(along if type(along) is tuple else (), itertools.repeat(None))
        parts = (_resized(v, lengths, own, batch_ndim) for v, own in zip(node, each, strict=False))
        return getattr(node, "_make", tuple)(parts)
    return node


def _fields_resized(node: Pytree, lengths: Lengths, batch_ndim: int) -> Pytree:
    twin = object.__new__(type(node))
    fields = vars(twin)
    fields.update(vars(node))
    if isinstance(node, Dataset) and node.weight is None:
        # So that weighted and unweighted rows share a program.
        fields["weight"] = np.ones(len(node.y), node.X.dtype)
    for field in fields_of(node):
        if (along := field.metadata.get("along")) and field.name in fields:
            inner = lengths
            if along.columns_are_rows:
                inner = {Axis.COLUMNS: lengths.get(Axis.ROWS)}
            depth = batch_ndim + along.is_stack
            fields[field.name] = _resized(fields[field.name], inner, along, depth)
    return twin


def _array_resized(array: Any, lengths: Lengths, along: Along, batch_ndim: int) -> Any:
    if pair := lengths.get(along.counts):
        return np.asarray(array) + np.int32(pair[1] - pair[0])
    for place, axis in enumerate(along.axes, batch_ndim):
        if not (pair := lengths.get(axis)):
            continue
        old, new = pair
        if along.is_spread and np.ndim(array) == place:
            array = np.repeat(np.asarray(array)[..., None], old, -1)
        if new > old:
            if np.shape(array)[place : place + 1] != (old,):
                raise _MismatchError
            fill = along.fill if axis is Axis.ROWS else along.fill or 0
            array = lengthened(np.asarray(array), place, new, fill)
        elif new < old <= array.shape[place]:  # Landmarks are fewer than the rows, and stay.
            array = np.asarray(array)[(*(slice(None),) * place, slice(new - old))]
    return array
