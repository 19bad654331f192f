"""Checking a model and its training rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.dataset import Dataset
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model, Task, require_model
from jaxsl.core.pytree import FINITE, NON_NEGATIVE, Domain
from jaxsl.core.schema import Schema, Source, Term, feature_names, first_features
from jaxsl.inputs.aligning import is_pandas, with_labels_matched
from jaxsl.inputs.arrays import (
    AnyArray,
    arranged,
    describe,
    refuse_formula,
    remainder,
    rounded,
    working_dtype,
)
from jaxsl.inputs.columns import as_columns, find_finite_rows, finite_rows, refuse_row, without_gaps
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.hyperparameters import checked, in_domain
from jaxsl.inputs.label_tables import is_label_table, read_label_table
from jaxsl.inputs.labels import encode_labels, require_order, require_two_classes, warn_of_shares
from jaxsl.inputs.noise import without_noise
from jaxsl.inputs.sharded import across_devices
from jaxsl.inputs.vectors import (
    declared_order,
    read_labels,
    read_numbers,
    require_aligned,
    require_apart,
)
from jaxsl.runtime.compiling import Compiled
from jaxsl.runtime.tracing import is_traced

_FOR_GAPS = 'To delete such rows, fit with missing="drop".'


class Prepared(NamedTuple):
    model: Model
    data: Dataset
    labels: Labels | None
    schema: Schema | None


@across_devices
def prepare_inputs(
    model: Model,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    *,
    allow_one_class: bool = False,
    schema: Schema | None = None,
    is_penalised: bool = False,
) -> Prepared:
    """Check and encode the arguments of any verb that takes X and y.

    A data frame is encoded by `schema`, if there is one. `is_penalised` says that a penalty is
    yet to be chosen.
    """
    require_model(model)
    require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
    refuse_formula("y", y)
    if schema is None:
        require_apart(X, y, model.formula)
    known = schema
    X, schema = read_table(X, schema, sample_weight, model, is_penalised=is_penalised)
    X = arranged(model, X)
    if not len(X):
        raise ValueError("X has no rows.")
    dtype = working_dtype(X)
    weight = read_weight(sample_weight, len(X), dtype)
    if any(map(is_pandas, jax.tree.leaves(model))):

        def found() -> Any:
            given = read_labels("y", y), classes, model.task, weight
            return encode_labels(*given, declared=declared_order(y))[1].values.tolist()

        names = model.formula.feature_names if model.formula else feature_names
        model = with_labels_matched(model, schema and names(schema), found)
    model = checked(model, dtype)
    live = None if weight is None or is_traced(weight) else np.asarray(weight) > 0
    # Until traced weights are known, no row is sure to count.
    required = np.full(len(X), weight is None) if live is None else live

    columns = as_columns(without_noise(model, X, live), dtype, live)
    finite = None
    if not is_traced(X):
        filled = without_gaps(columns) if model.imputer else columns
        finite = find_finite_rows(X, filled)
        if (bad := required & ~finite).any():
            refuse_row(X, filled, int(bad.argmax()), feature_names(schema or ()))
        model.check_rows(X, required)

    y, y_remainder, labels = read_outcome(
        model, y, classes, weight, required, dtype, allow_one_class
    )
    if offset is not None:
        given = read_offset(offset, len(X))
        offset = model.arrange_offset(within(FINITE, "offset", given, dtype, required, _FOR_GAPS))

    n_classes = None if labels is None else labels.count
    data = Dataset(columns, y, y_remainder, weight, offset, np.array(True), n_classes)  # type: ignore[arg-type]
    if model.reads_terms:
        data = data.replace(terms=_named_terms(model, schema or known, X.shape[1]))
    if is_traced((model, data)):
        data = data.replace(valid=_audit(model, data, finite, allow_one_class))
    return Prepared(model, data, labels, schema)


def _named_terms(model: Model, schema: Schema | None, n_columns: int) -> tuple[Term, ...]:
    schema = schema or tuple(Source(f"x{j}") for j in range(n_columns))
    if not model.formula:
        return tuple(Term(s.name, s.width, (s.name,), features=s.features) for s in schema)
    terms, names = model.formula.feature_terms(schema), model.formula.feature_names(schema)
    placed = zip(terms, first_features(terms), strict=True)
    return tuple(term._replace(features=names[at : at + term.width]) for term, at in placed)


def read_outcome(
    model: Model,
    y: Any,
    classes: Any,
    weight: Any,
    required: np.ndarray,
    dtype: np.dtype,
    allow_one_class: bool,
) -> tuple[Any, Any, Labels | None]:
    """y as a `Dataset` holds it, what rounding took off it, and any labels."""
    labels = None
    y_remainder = None
    if model.task is Task.REGRESSION:
        if classes is not None:
            raise TypeError(f"classes= is for classifiers, not for this {type(model).__name__}.")
        y, y_remainder = _read_response(y, model.support, required, dtype)
    elif is_label_table(given := read_labels("y", y, are_classes=classes is None)):
        y, labels = read_label_table(y, classes, _table_support(model, given), required, dtype)
    else:
        given = one_for_each_row("y", given, len(required))
        declared = declared_order(y)
        y, labels = encode_labels(given, classes, model.task, weight, declared=declared)
        if model.orders_classes and classes is None:
            require_order(labels, declared)
        if not is_traced(y) and not allow_one_class:
            require_two_classes(
                np.asarray(y), labels, None if weight is None or is_traced(weight) else required
            )
        if classes is None:
            warn_of_shares(labels)
    return y, y_remainder, labels


def read_offset(offset: Any, n_rows: int) -> AnyArray:
    array = read_numbers("offset", offset)
    if array.ndim == 0:
        return (jnp if is_traced(array) else np).broadcast_to(array, (n_rows,))
    return one_for_each_row("offset", array, n_rows, max_ndim=2)


def one_for_each_row(name: str, array: AnyArray, n_rows: int, max_ndim: int = 1) -> AnyArray:
    if not 1 <= array.ndim <= max_ndim or not array.size:
        allowed = f"({n_rows},) or ({n_rows}, K)" if max_ndim > 1 else f"({n_rows},)"
        raise ValueError(f"{name} must have shape {allowed}, but its shape is {array.shape}.")
    if array.shape[0] != n_rows:
        raise ValueError(f"X has {n_rows} rows, but {name} has {array.shape[0]}.")
    return array


def read_weight(sample_weight: Any, n_rows: int, dtype: np.dtype) -> AnyArray | None:
    if sample_weight is None:
        return None
    given = one_for_each_row("sample_weight", read_numbers("sample_weight", sample_weight), n_rows)
    weight = within(NON_NEGATIVE, "sample_weight", given, dtype, np.ones(n_rows, bool))
    if not is_traced(weight) and weight.max() < np.finfo(dtype).tiny:
        raise ValueError(f"sample_weight is zero in every row (as {dtype}), which leaves no data.")
    return weight


def _table_support(model: Model, y: AnyArray) -> Domain:
    if model.table_support is None:
        raise ValueError(
            f"y must have shape ({len(y)},), but its shape is {y.shape}. A column for each class "
            "is for the Softmax loss, as probabilities, or for OneVsRest, as many labels a row."
        )
    return model.table_support


def _read_response(
    y: Any, support: Domain, required: AnyArray, dtype: np.dtype
) -> tuple[AnyArray, AnyArray | None]:
    given = one_for_each_row("y", read_numbers("y", y), len(required), max_ndim=2)
    held = within(support, "y", given, dtype, required, _FOR_GAPS)
    return held, remainder(given, held)


def within(
    domain: Domain,
    name: str,
    given: AnyArray,
    dtype: np.dtype,
    required: AnyArray,
    if_nan: str = "",
) -> AnyArray:
    held = rounded(given, dtype)
    if not is_traced(held):
        bad = ~domain.contains(held).reshape(len(held), -1) & required[:, None]
        if bad.any():
            value = describe(np.asarray(given).flat[bad.argmax()], dtype)
            row = bad.argmax() // bad.shape[1]
            problem = f"{name} must be {domain.description}, but row {row} is {value}."
            raise ValueError(f"{problem} {if_nan}".strip() if value == "nan" else problem)
    return held


def audit(model: Model, data: Dataset, finite: AnyArray | None, allow_one_class: bool) -> Any:
    """The rules above, as one flag. It is traceable, and stays in NumPy if its arguments are."""
    is_valid = finite
    if is_valid is None:
        is_valid = finite_rows((without_gaps(data.X) if model.imputer else data.X).values)
    holds_positions = data.n_classes is not None and data.y.ndim == 1
    support: Any = model.support if data.n_classes is None else model.table_support
    response = data.y >= 0 if holds_positions else support.contains(data.y)
    for holds in (response, None if data.offset is None else FINITE.contains(data.offset)):
        if holds is not None:
            is_valid = is_valid & (holds.all(axis=1) if holds.ndim > 1 else holds)
    live = None if data.weight is None else data.weight > 0
    if live is None:
        valid = is_valid.all()
    else:
        valid = ((is_valid | ~live) & NON_NEGATIVE.contains(data.weight)).all() & live.any()
    if is_traced(model):
        valid &= in_domain(model)
    if not holds_positions or allow_one_class:
        return valid
    if live is None:
        return valid & (data.y.min() < data.y.max())
    return valid & (
        data.y.min(where=live, initial=data.n_classes) < data.y.max(where=live, initial=0)
    )


_audit = Compiled(audit, static=("allow_one_class",))
