"""How far a streamed fit has come, and that on disk: a `.npz` of arrays, placed by some JSON."""

import dataclasses
import hashlib
import json
import math
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model
from jaxsl.inputs.hyperparameters import checked
from jaxsl.linalg.basis import Basis
from jaxsl.linalg.running_moments import Moments
from jaxsl.losses.base import FunctionLoss
from jaxsl.models.linear import Anchor, Linear, LinearRegression
from jaxsl.scale.stream.batches import Answer, Batch, Layout, Stage
from jaxsl.scale.stream.newton import NewtonPass
from jaxsl.scale.stream.one_pass import DiscriminantPass, LeastSquaresPass
from jaxsl.scale.stream.sample import PilotPass, Recheck, Sample
from jaxsl.scale.stream.totals import Peaks, Probe, Reference, Sums
from jaxsl.solvers.linear.rows import Sizes
from jaxsl.storage import archive

_CHECKSUM_BYTES = 4

_FORMAT = "jaxsl stream checkpoint 1"
_MANIFEST = "manifest"

# Saving takes at most a fiftieth of the time.
_LEAST_SECONDS_APART = 1.0
_WORK_FOR_EACH_SAVE = 50
# A file that has just been read is left alone this long, while a wrong source has time to show.
_SECONDS_AFTER_RESUMING = 30.0
# Saves in a row that may be refused before the fit is stopped.
_MAX_REFUSALS = 2


@dataclass
class Progress:
    """Batches are cut into blocks of one size, so that how they are cut changes nothing.

    Attributes:
        layout, stage: None until a batch has had rows.
        block: its first `n_waiting` rows have been read, but have not reached the stage.
        n_done: the batches of this pass that have been taken in.
        checksums: one for each batch of the first pass.
        has_ended: whether the first pass has met the end of the source.
    """

    layout: Layout | None = None
    stage: Stage | None = None
    block: np.ndarray | None = None
    n_waiting: int = 0
    n_passes: int = 0
    n_done: int = 0
    checksums: bytearray = field(default_factory=bytearray)
    has_ended: bool = False
    used_weights: bool = False

    @property
    def n_known(self) -> int:
        return len(self.checksums) // _CHECKSUM_BYTES

    def has_seen(self, number: int, batch: Batch) -> bool:
        start = _CHECKSUM_BYTES * number
        return self.checksums[start : start + _CHECKSUM_BYTES] == _checksum(batch)

    def meet(self, model: Model, batch: Batch) -> None:
        """Learn of a new batch, in the first pass."""
        if len(batch.y):
            if self.layout is None or self.stage is None:
                self.layout = Layout.like(batch)
                self.stage = _first_stage(checked(model, self.layout.dtype), self.layout)
            self.layout.include(batch, model.task)
            self.stage.check_memory(model, self.layout)
        self.checksums += _checksum(batch)
        self.used_weights |= batch.weight is not None

    def take(self, model: Model, batch: Batch) -> None:
        if self.layout is not None and self.stage is not None:
            if self.block is None:
                rows = self.stage.block_rows(model, self.layout)
                self.block = np.zeros((rows, self.layout.width))
            batch = self.layout.renumbered(batch)
            start = 0
            while start < len(batch.y):
                space = self.block[self.n_waiting :][: len(batch.y) - start]
                self.layout.write(space, batch, start)
                start = start + len(space)
                self.n_waiting = self.n_waiting + len(space)
                if self.n_waiting == len(self.block):
                    self.flush(model)
        self.n_done += 1

    def flush(self, model: Model) -> None:
        if self.n_waiting and self.layout and self.stage and self.block is not None:
            # What overflows is reported by the fit's status, as it is in memory.
            with np.errstate(all="ignore"):
                model = checked(model, self.layout.dtype)
                self.stage.add(model, self.layout, self.block[: self.n_waiting])
            self.n_waiting = 0

    def end_pass(self, model: Model) -> None:
        if self.layout is None:
            raise ValueError("batches() gave no rows of positive weight, which leaves no data.")
        self.layout.require_two_classes()
        self.flush(model)
        self.block = None
        self.has_ended = True

    def conclude(self, model: Model) -> Answer | None:
        """The answer, or else get ready for another pass."""
        assert self.layout is not None
        assert self.stage is not None
        with np.errstate(all="ignore"):
            outcome = self.stage.conclude(checked(model, self.layout.dtype), self.layout)
        if isinstance(outcome, Answer):
            return outcome
        self.stage = outcome
        self.n_passes = self.n_passes + 1
        self.n_done = 0
        return None


def _first_stage(model: Any, layout: Layout) -> Stage:
    if not isinstance(model, Linear):
        return DiscriminantPass.begin(model, layout)
    _require_penalties_match(model, layout)
    return (LeastSquaresPass if model.loss.is_quadratic else PilotPass).begin(model, layout)


def _require_penalties_match(model: Linear, layout: Layout) -> None:
    """Trace an objective, which refuses a penalty of the wrong length, before a long pass."""
    plain = LinearRegression(l2=model.l2, l1=model.l1, fit_intercept=model.fit_intercept)

    def trace(X: jax.Array) -> None:
        data = Dataset(Columns(X, X[0]), X.sum(axis=1), None, None, None, X.any())
        plain.problem(data)
        plain.objective(plain.init_params(data, None), data)

    jax.eval_shape(trace, jax.ShapeDtypeStruct((1, layout.n_columns), layout.dtype))


def _checksum(batch: Batch) -> bytes:
    return batch.checksum.to_bytes(_CHECKSUM_BYTES)


# The only types that a file can name.
_STAGES = DiscriminantPass, LeastSquaresPass, NewtonPass, PilotPass, Recheck
_PARTS = Anchor, Basis, Columns, Layout, Moments, Peaks, Probe, Reference, Sample, Sizes, Sums
# The fields that a file knows by another name.
_STORED_AS: dict[type, dict[str, str]] = {
    Sizes: {"gradient": "slope"},
    NewtonPass: {"has_high_leverage": "has_far_rows"},
}
# A field that a file may hold, and that nothing reads.
_UNREAD: dict[type, str] = {Basis: "rotated"}
_RECORDS = {kind.__name__: kind for kind in (Progress, *_STAGES, *_PARTS)}


class Checkpoint:
    """The file at `path`. With no path, nothing is kept."""

    def __init__(self, path: str | os.PathLike[str] | None, model: Model) -> None:
        self.path = None if path is None else Path(path)
        self.model = model
        self.resumed = False
        self._due = 0.0
        self._n_refusals = 0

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
        self.resumed = True
        self._due = time.monotonic() + _SECONDS_AFTER_RESUMING
        return progress

    def save_if_due(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self.save(progress)

    def save(self, progress: Progress) -> None:
        """Replace the file in one step, so that a kill leaves the old one or the new."""
        if self.path is None:
            return
        began = time.monotonic()
        arrays: dict[str, np.ndarray] = {}
        manifest = _FORMAT, _fingerprint(self.model, progress.layout), _encode(progress, arrays)
        arrays[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        try:
            archive.write_arrays(self.path, arrays)
        except PermissionError:
            # On Windows a file that is being scanned or read cannot be replaced for a moment.
            if self._n_refusals >= _MAX_REFUSALS:
                raise
            self._n_refusals += 1
        else:
            self._n_refusals = 0
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS_APART, _WORK_FOR_EACH_SAVE * (now - began))


def _read(path: Path) -> tuple[str, Progress]:
    try:
        arrays = archive.read_arrays(path, math.inf, _MANIFEST, kinds=archive.NUMBERS + "US")
        kind, fingerprint, tree = json.loads(arrays[_MANIFEST].tobytes())
        if kind != _FORMAT:
            raise ValueError(f"its format is {kind!r}")
        return fingerprint, _decode(tree, arrays)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a checkpoint of this version of fit_stream. Delete it, "
            "or pass another path, to start afresh."
        ) from error


def _encode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if type(node) in _RECORDS.values():
        fields = vars(node) if dataclasses.is_dataclass(node) else node._asdict()
        names = _STORED_AS.get(type(node), {})
        encoded = {names.get(name, name): _encode(part, arrays) for name, part in fields.items()}
        return [type(node).__name__, encoded]
    if isinstance(node, tuple):
        return ["tuple", [_encode(part, arrays) for part in node]]
    if isinstance(node, np.ndarray | np.generic | bytearray):
        name = f"arr_{len(arrays)}"
        arrays[name] = np.asarray(node)
        return ["bytes" if isinstance(node, bytearray) else "array", name]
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
    names = {stored: name for name, stored in _STORED_AS.get(_RECORDS[kind], {}).items()}
    decoded = {names.get(name, name): _decode(part, arrays) for name, part in fields.items()}
    decoded.pop(_UNREAD.get(_RECORDS[kind]), None)
    return _RECORDS[kind](**decoded)


def _fingerprint(model: Model, layout: Layout | None) -> str:
    """The model's structure and numbers, and the program of a loss that is a plain function."""
    leaves, structure = jax.tree.flatten(checked(model, np.dtype(float)))
    text = f"{structure} {jax.dtypes.canonicalize_dtype(float)}"
    # The format leaves out two fields that are None: `penalty`, and a softmax's `smoothing`.
    text = text.replace(", None])) float", "])) float") if isinstance(model, Linear) else text
    text = text.replace("Softmax[()], [*, None]", "Softmax[()], [*]")
    loss = getattr(model, "loss", None)
    if isinstance(loss, FunctionLoss) and layout is not None:
        row = jax.ShapeDtypeStruct(layout.y_shape, layout.dtype)
        program = jax.make_jaxpr(lambda score, y: loss(score, y))(row, row)
        text = f"{text} {program}"
        leaves = [*leaves, *program.consts]
    # Addresses differ from one process to the next.
    text = re.sub(r" at 0x[0-9a-f]+", "", text)
    return hashlib.sha256(f"{text} {[np.asarray(x).tolist() for x in leaves]}".encode()).hexdigest()
