"""Arguments that name columns of X, a formula with its response, and rows that are dropped."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.extras import nw
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, require_model
from jaxsl.core.schema import Roles, Schema
from jaxsl.inputs.derived import Reader
from jaxsl.inputs.frames import rows_with_gaps
from jaxsl.inputs.headers import as_frame, column_named, columns_of
from jaxsl.inputs.sharded import on_host
from jaxsl.inputs.training import one_for_each_row
from jaxsl.inputs.vectors import read_groups, read_labels, read_numbers, require_aligned
from jaxsl.runtime.tracing import is_traced


class Rows(NamedTuple):
    X: Any
    y: Any
    sample_weight: Any
    offset: Any


class Call(NamedTuple):
    """A verb's rows, with data in place of every name.

    Attributes:
        formula: the right-hand side, if y was a whole formula.
        is_weighted: whether the user gave weights, and not only the dropping of rows.
    """

    rows: Rows
    formula: str | None
    roles: Roles | None
    is_weighted: bool
    n_dropped: Any

    def wrapped(self, model: Model) -> Model:
        return with_formula(model, self.formula)

    def told(self, result: Fit) -> Fit:
        """The fit or batch, knowing its columns."""
        count = self.n_dropped
        if count is not None:
            backend = jnp if is_traced(count) else np
            count = jax.device_put(backend.full(result.info.status.shape, count, np.int32))
        return result.replace(_roles=self.roles, _used_weights=self.is_weighted, n_dropped=count)


def read_call(
    model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, missing: str = "raise"
) -> Call:
    require_model(model)
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}.')
    names = [given if isinstance(given, str) else None for given in (y, sample_weight, offset)]
    roles = Roles._make([*names, missing == "drop", False])
    rows = Rows(X, y, sample_weight, offset)
    if roles == Roles():
        return Call(rows, None, None, sample_weight is not None, None)
    formula = None
    used = list(filter(None, names))
    if used:
        frame = _frame(X, used[0])
        if roles.response and roles.response not in map(str, frame.columns) and "~" in y:
            from jaxsl.features.syntax import split_response

            response, text, formula = split_response(y)
            is_column = response.kind == "name"
            roles = roles._replace(
                response=response.value if is_column else text, is_computed=not is_column
            )
            used += response.names()
        rows = _looked_up(rows, roles)
        # They are no features, unless the formula says so.
        reader = with_formula(model, formula).formula
        spare = set(used) - set(reader.named if reader else ())
        rows = rows._replace(
            X=frame.drop([c for c in frame.columns if str(c) in spare]).to_native()
        )
    n_dropped = None
    if roles.drops:
        rows, n_dropped = _without_gaps(with_formula(model, formula), None, rows)
    return Call(rows, formula, roles, sample_weight is not None, n_dropped)


def rows_for(result: Fit, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Rows:
    """Rows for a fit, by the names that it keeps wherever an argument is not given."""
    own = result._roles or Roles()
    if y is None and own.response is None:
        raise TypeError("Pass y. It can be left out only if fit was given its name, or a formula.")
    can_name = as_frame("X", X) is not None

    def name_for(given: Any, kept: str | None) -> str | None:
        return given if isinstance(given, str) else kept if given is None and can_name else None

    roles = Roles(
        own.response if y is None else name_for(y, None),
        name_for(sample_weight, own.weight),
        name_for(offset, own.offset),
        is_computed=y is None and own.is_computed,
    )
    rows = _looked_up(Rows(X, y, sample_weight, offset), roles)
    return _without_gaps(result.model, result._schema, rows)[0] if own.drops else rows


def looked_up(X: Any, argument: str, given: Any) -> Any:
    """`given`, or the column of X that it names. A list of names gives a list of columns."""
    if isinstance(given, str):
        return column_named(_frame(X, given), argument, given)
    frame = as_frame("X", X) if isinstance(given, list | tuple) and 0 < len(given) <= 2 else None
    if frame is not None and all(isinstance(n, str) and n in frame.columns for n in given):
        return [column_named(frame, argument, name) for name in given]
    return given


def on_live_rows(name: str, groups: Any, sample_weight: Any) -> Any:
    """Labels with a live row's in place of any that a deleted row lacks."""
    if groups is None or sample_weight is None or is_traced((groups, sample_weight)):
        return groups
    labels, weight = (
        read_groups(name, on_host(groups)),
        read_numbers("sample_weight", on_host(sample_weight)),
    )
    if labels.shape != weight.shape or not (is_spare := _is_missing(labels) & (weight == 0)).any():
        return groups
    return np.where(is_spare, labels[weight.argmax()], labels)


def with_formula(model: Model, text: str | None) -> Model:
    if text is None or (model.formula and model.formula.formula == text):
        return model
    from jaxsl.features.formula import Formula
    from jaxsl.models.pipeline import Pipeline

    if model.formula:
        raise TypeError("The model has a formula already, so y must be data or a column's name.")
    if isinstance(model, Pipeline):
        return model.replace(transforms=(Formula(text), *model.transforms))
    if model.imputer:
        raise TypeError(
            "With a formula, Impute goes outside any wrapper: Pipeline([Impute()], wrapper)."
        )
    return Pipeline([Formula(text)], model)


def _frame(X: Any, name: str) -> nw.DataFrame[Any]:
    if (frame := as_frame("X", X)) is None:
        raise TypeError(
            f"{name[:60]!r} names columns, so X must be a data frame, not {type(X).__name__}."
        )
    return frame


def _looked_up(rows: Rows, roles: Roles) -> Rows:
    names = zip(Rows._fields[1:], (roles.response, roles.weight, roles.offset), strict=True)
    found = {
        argument: _computed(rows.X, name)
        if argument == "y" and roles.is_computed
        else looked_up(rows.X, argument, name)
        for argument, name in names
        if name is not None
    }
    return rows._replace(**found)


def _computed(X: Any, response: str) -> np.ndarray:
    from jaxsl.features.derived import derive
    from jaxsl.features.syntax import split_response

    node = split_response(f"{response} ~ 1")[0]
    frame = _frame(X, response)
    for name in node.names():
        column_named(frame, "y", name)
    reader = Reader(columns_of("X", frame), is_new=False)
    values = derive(node, reader)
    if node.has_text:
        return values
    is_given = ~np.any([np.isnan(reader.numbers(name)) for name in node.names()], axis=0)
    # No value is not a gap, and must not be dropped as one.
    return np.where(is_given & np.isnan(values), np.inf, values)


def _without_gaps(model: Model, schema: Schema | None, rows: Rows) -> tuple[Rows, Any]:
    """With a weight of zero on each row that has a gap, and how many rows that deletes."""
    require_aligned(**rows._asdict())
    has_gap = rows_with_gaps(rows.X, schema, model)
    if not (n_rows := len(has_gap)):
        raise ValueError("X has no rows.")
    weight = np.ones(n_rows, np.float32) if rows.sample_weight is None else rows.sample_weight
    weight = one_for_each_row("sample_weight", read_numbers("sample_weight", weight), n_rows)
    others = {"y": read_labels("y", rows.y), "sample_weight": weight}
    if rows.offset is not None and np.ndim(rows.offset):
        others["offset"] = read_numbers("offset", rows.offset)
    for name, array in others.items():
        is_missing = _is_missing(one_for_each_row(name, array, n_rows, max_ndim=2))
        has_gap = has_gap | is_missing.reshape(n_rows, -1).any(axis=1)
    if not is_traced(has_gap) and has_gap.all():
        raise ValueError('Every row has a gap, so missing="drop" leaves none. Is a column empty?')
    kept = (jnp if is_traced((has_gap, weight)) else np).where(has_gap, 0, weight)
    return rows._replace(sample_weight=kept), (has_gap & (weight != 0)).sum()


def _is_missing(array: Any) -> Any:
    if array.dtype != object:
        return array != array
    return np.array([cell is None or cell != cell for cell in array.flat]).reshape(array.shape)
