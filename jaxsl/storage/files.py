"""`save` and `load`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsl.core.fit import Fit
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.status import Info
from jaxsl.core.table import Table
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.queries import require_fit
from jaxsl.runtime.tracing import is_traced
from jaxsl.storage import archive
from jaxsl.storage.archive import Unreadable, damaged
from jaxsl.storage.decoding import NEEDS_X64, Decoder
from jaxsl.storage.encoding import Encoder
from jaxsl.storage.own import match

Description = dict[str, Any]
Arrays = dict[str, np.ndarray]

FORMAT = "jaxsl.fit"
VERSION = 1
# The entry for version v rewrites its description and arrays, in place, as those of version v + 1.
MIGRATIONS: dict[int, Callable[[Description, Arrays], None]] = {}

_MAX_LABEL_BYTES = 2**28


def save(path: str | os.PathLike[str], result: Fit) -> None:
    """Write a fit, or a batch of fits, to one .npz file that holds no code.

    The file appears whole or not at all: if saving fails, an earlier file stays as it was. Your own
    functions and classes are stored by name alone, and `load` must be given them again. A model
    that keeps training rows, such as k-NN, has them in its file. Call this outside `jit` and
    `vmap`.

    Args:
        path: the file to write. No suffix is added.
        result: the `Fit`.

    Examples:
        >>> import tempfile
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LinearRegression(), [[0], [1], [2]], [1, 3, 5])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sl.save(f"{folder}/line.npz", result)
        ...     loaded = sl.load(f"{folder}/line.npz")
        >>> print(f"{sl.predict(loaded, [[3]])[0]:.2f}")
        7.00
    """
    if isinstance(path, Fit):
        raise TypeError("The path comes first: write save(path, result).")
    require_fit(result)
    if is_traced(result):
        raise TypeError("save runs on the host; call it on the result, outside jit and vmap.")
    encoder = Encoder()
    fit = encoder.encode(result)
    heading = {"format": FORMAT, "version": VERSION, "precision": result._origin.dtype.name}
    archive.write(Path(path), heading | {"own": encoder.own.places, "fit": fit}, encoder.arrays)


def load(path: str | os.PathLike[str], *, functions: Any = (), max_bytes: float = 2**32) -> Fit:
    """Read a fit that `save` wrote.

    No code in the file is run, and nothing that it names is imported.

    Args:
        path: the file to read.
        functions: your own functions and classes that the model holds: a list, matched by
            `__name__`, or a dict from the names in the file, which the error for a missing one
            lists. For an equinox or flax module, pass one of the same structure.
        max_bytes: the largest file to read.

    Returns:
        The `Fit`, or the batch, with the same arrays bit for bit.

    Raises:
        ValueError: if the file is foreign, damaged, too large or newer than this release, or is
            float64 while JAX's x64 is off.

    Examples:
        >>> import tempfile
        >>> import jaxsl as sl
        >>> def squared(score, y):
        ...     return (score - y) ** 2
        >>> result = sl.fit(sl.Linear(squared), [[0], [1], [2]], [1, 3, 5])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sl.save(f"{folder}/line.npz", result)
        ...     loaded = sl.load(f"{folder}/line.npz", functions=[squared])
        >>> print(f"{loaded.params.coef[0]:.2f}")
        2.00
    """
    try:
        description, arrays = archive.read(Path(path), max_bytes)
        return _restore(description, arrays, functions)
    except Unreadable as error:
        raise ValueError(f"{os.fspath(path)!r} {error}") from error.__cause__


def _restore(description: Any, arrays: Arrays, functions: Any) -> Fit:
    try:
        for version in range(_version(description), VERSION):
            MIGRATIONS[version](description, arrays)
        if description["precision"] == "float64" and jax.numpy.result_type(float) != np.float64:
            raise Unreadable(f"holds a float64 fit, and JAX's x64 is off. {NEEDS_X64}")
        result = Decoder(arrays, match(description["own"], functions)).decode(description["fit"])
        _require_whole(result)
    except Unreadable:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"its description is malformed: {error!r}") from error
    return result


def _version(description: Any) -> int:
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise Unreadable("is not a fit that jaxsl.save wrote: its description is of another kind.")
    version = description["version"]
    if type(version) is not int or version < 1:
        raise damaged(f"its version is {version!r}")
    if version > VERSION:
        raise Unreadable(
            f"has format version {version}, newer than the version {VERSION} that this release "
            "reads. Upgrade jaxsl."
        )
    return version


def _require_whole(result: Any) -> None:
    parts = (result, Fit), (result.model, Model), (result.info, Info)
    if not all(isinstance(*part) for part in parts):
        raise damaged("it describes no fit")
    batch = result.info.status.shape
    if result._origin.shape[: len(batch)] != batch:
        raise damaged("its arrays disagree on the shape of the batch")
    if result._labels is not None and result._labels.numbers is None:
        _require_small(result._labels)
    if result.model.formula and result._schema:
        # Text that has been edited makes other features than the parameters are for.
        codes = tuple(
            np.zeros(1, np.int32) for source in result._schema if source.levels is not None
        )
        numbers = np.zeros((1, len(result._schema) - len(codes)), result._origin.dtype)
        X = as_columns(Table(numbers, codes, result._schema, is_named=True), numbers.dtype)
        jax.eval_shape(lambda: result.map(lambda entry: entry._scores(X, None)))


def _require_small(labels: Labels) -> None:
    """The width of text is one more claim that memory would be allocated for."""
    is_plain = re.fullmatch(r"[<>|][biufUS][1-9]\d{0,7}", labels.others_dtype)
    if not is_plain or np.dtype(labels.others_dtype).itemsize * labels.count > _MAX_LABEL_BYTES:
        raise damaged(f"its labels have dtype {labels.others_dtype!r}")
