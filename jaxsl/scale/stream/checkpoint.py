"""A streamed fit's progress on disk: a `.npz` of arrays, and JSON that says where each belongs."""

import dataclasses
import hashlib
import json
import os
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsl.core.dataset import Columns
from jaxsl.core.model import Model
from jaxsl.inputs.hyperparameters import checked
from jaxsl.linalg.basis import Basis
from jaxsl.losses.base import FunctionLoss
from jaxsl.models.linear import Anchor
from jaxsl.scale.stream.discriminants import DiscriminantPass
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.least_squares import LeastSquaresPass
from jaxsl.scale.stream.moments import Moments
from jaxsl.scale.stream.newton import NewtonPass, Reference
from jaxsl.scale.stream.pilot import PilotPass, Recheck
from jaxsl.scale.stream.progress import Progress
from jaxsl.scale.stream.sample import Sample
from jaxsl.scale.stream.survey import Peaks, Probe, Sums
from jaxsl.solvers.linear.rows import Sizes

_FORMAT = "jaxsl stream checkpoint 1"
# The only types that a file can name.
_STAGES = DiscriminantPass, LeastSquaresPass, NewtonPass, PilotPass, Recheck
_PARTS = Anchor, Basis, Columns, Layout, Moments, Peaks, Probe, Reference, Sample, Sizes, Sums
_RECORDS = {kind.__name__: kind for kind in (Progress, *_STAGES, *_PARTS)}

_LEAST_SECONDS_APART = 1.0
_WORK_FOR_EACH_SAVE = 50
# A file that has just been read is left alone this long, while a wrong source has time to show.
_SECONDS_AFTER_RESUMING = 30.0


class Checkpoint:
    """The file at `path`. With no path, nothing is kept."""

    def __init__(self, path: str | os.PathLike[str] | None, model: Model) -> None:
        self.path, self.model = None if path is None else Path(path), model
        self.resumed, self._due = False, 0.0

    def load(self) -> Progress:
        """Where an earlier run stood, or else the beginning."""
        if self.path is None or not self.path.exists():
            return Progress()
        fingerprint, progress = _read(self.path)
        if fingerprint != _fingerprint(self.model, progress.layout):
            raise ValueError(
                f"The checkpoint {self.path} is from another model, or another setting of "
                "jax_enable_x64. Pass the same model to resume, or another path to start afresh."
            )
        self.resumed, self._due = True, time.monotonic() + _SECONDS_AFTER_RESUMING
        return progress

    def save_if_due(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self.save(progress)

    def save(self, progress: Progress) -> None:
        """Replace the file in one step, so that a kill leaves the old one or the new."""
        if self.path is None:
            return
        began, partial = time.monotonic(), self.path.with_name(self.path.name + ".partial")
        arrays: list[np.ndarray] = []
        manifest = _FORMAT, _fingerprint(self.model, progress.layout), _encode(progress, arrays)
        with partial.open("wb") as file:
            text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
            np.savez(file, *arrays, manifest=text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS_APART, _WORK_FOR_EACH_SAVE * (now - began))


def _read(path: Path) -> tuple[str, Progress]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if damaged := zipfile.ZipFile(file).testzip():
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
                kind, fingerprint, tree = json.loads(arrays["manifest"].tobytes())
                if kind != _FORMAT:
                    raise ValueError(f"its format is {kind!r}")
                return fingerprint, _decode(tree, arrays)
        except Exception as error:  # Damage can surface as nearly any error of zipfile's.
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint of this version of fit_stream "
                f"({error}). Delete it, or pass another path, to start afresh."
            ) from error


def _encode(node: Any, arrays: list[np.ndarray]) -> Any:
    if type(node) in _RECORDS.values():
        fields = vars(node) if dataclasses.is_dataclass(node) else node._asdict()
        return [type(node).__name__, {name: _encode(part, arrays) for name, part in fields.items()}]
    if isinstance(node, tuple):
        return ["tuple", [_encode(part, arrays) for part in node]]
    if isinstance(node, np.ndarray | np.generic | bytearray):
        arrays.append(np.asarray(node))
        return ["bytes" if isinstance(node, bytearray) else "array", f"arr_{len(arrays) - 1}"]
    return ["plain", node]


def _decode(tree: Any, arrays: Any) -> Any:
    match tree:
        case ["plain", value]:
            return value
        case ["array", name]:
            return arrays[name] if arrays[name].ndim else arrays[name][()]
        case ["bytes", name]:
            return bytearray(arrays[name])
        case ["tuple", parts]:
            return tuple(_decode(part, arrays) for part in parts)
    kind, fields = tree
    return _RECORDS[kind](**{name: _decode(part, arrays) for name, part in fields.items()})


def _fingerprint(model: Model, layout: Layout | None) -> str:
    """The model's structure and numbers, and the program of a loss that is a plain function."""
    leaves, structure = jax.tree.flatten(checked(model, np.dtype(float)))
    text = f"{structure} {jax.dtypes.canonicalize_dtype(float)}"
    loss = getattr(model, "loss", None)
    if isinstance(loss, FunctionLoss) and layout is not None:
        row = jax.ShapeDtypeStruct(layout.y_shape, layout.dtype)
        program = jax.make_jaxpr(lambda score, y: loss(score, y))(row, row)
        text, leaves = f"{text} {program}", [*leaves, *program.consts]
    # Addresses differ from one process to the next.
    text = re.sub(r" at 0x[0-9a-f]+", "", text)
    return hashlib.sha256(f"{text} {[np.asarray(x).tolist() for x in leaves]}".encode()).hexdigest()
