"""How far a streamed fit has come: everything that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model
from jaxsl.inputs.hyperparameters import checked
from jaxsl.losses.regression import Squared
from jaxsl.models.linear import Linear, LinearRegression
from jaxsl.scale.stream.discriminants import DiscriminantPass
from jaxsl.scale.stream.door import Batch
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.least_squares import LeastSquaresPass
from jaxsl.scale.stream.pilot import PilotPass
from jaxsl.scale.stream.stage import Answer, Stage

_CHECKSUM_BYTES = 4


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
            self.stage.require_room(model, self.layout)
        self.checksums += _checksum(batch)
        self.used_weights |= batch.weight is not None

    def take(self, model: Model, batch: Batch) -> None:
        if self.layout is not None and self.stage is not None:
            if self.block is None:
                rows = self.stage.block_rows(model, self.layout)
                self.block = np.zeros((rows, self.layout.width))
            batch, start = self.layout.renumbered(batch), 0
            while start < len(batch.y):
                room = self.block[self.n_waiting :][: len(batch.y) - start]
                self.layout.write(room, batch, start)
                start, self.n_waiting = start + len(room), self.n_waiting + len(room)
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
        self.block, self.has_ended = None, True

    def conclude(self, model: Model) -> Answer | None:
        """The answer, or else get ready for another pass."""
        assert self.layout is not None
        assert self.stage is not None
        with np.errstate(all="ignore"):
            outcome = self.stage.conclude(checked(model, self.layout.dtype), self.layout)
        if isinstance(outcome, Answer):
            return outcome
        self.stage, self.n_passes, self.n_done = outcome, self.n_passes + 1, 0
        return None


def _first_stage(model: Any, layout: Layout) -> Stage:
    if not isinstance(model, Linear):
        return DiscriminantPass.begin(model, layout)
    _require_penalties_match(model, layout)
    return (LeastSquaresPass if type(model.loss) is Squared else PilotPass).begin(model, layout)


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
