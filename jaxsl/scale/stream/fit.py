"""`fit_stream`: the loop over passes, and over the batches of each."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from tqdm import tqdm

from jaxsl.api.outcome import raise_if_invalid, warn_unless_converged
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, require_model
from jaxsl.inputs.fittable import fittable
from jaxsl.inputs.hyperparameters import checked
from jaxsl.losses.unknowns import require_known
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Linear
from jaxsl.models.qda import QDA
from jaxsl.runtime.tracing import is_traced
from jaxsl.scale.stream.batches import Answer, Batch, BatchReader
from jaxsl.scale.stream.checkpoint import Checkpoint, Progress
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.dispatch import require_served
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.newton.solver import Newton

_END = object()


def fit_stream(
    model: Model,
    batches: Callable[[], Iterable[Any]],
    *,
    classes: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Fit:
    """Fit a model to a stream of batches, with only one of them in memory at a time.

    The answer is what `fit` gives on all the batches joined. Least squares, `LDA` and `QDA` read
    the batches once, and other smooth losses a few times. It runs on the host, outside `jit`,
    `vmap` and `grad`.

    Args:
        model: `LDA`, `QDA`, or a linear model with a smooth loss. That leaves out
            `FirthRegression`, `ZeroInflated`, and a loss with parameters of its own to estimate.
        batches: a function that returns a fresh iterator of pairs `(X, y)`, or of dicts with `X`,
            `y` and any of `sample_weight`, `offset` and `classes`. Every call must give the same
            batches in the same order.
        classes: every label, if the whole stream may lack some. A single batch always may.
        checkpoint: a file to keep progress in. If it exists, the run resumes from it.
        progress: whether to show a progress bar, on standard error.

    Returns:
        A `Fit`, like that of `fit`.

    Raises:
        ValueError: if a batch is bad, or the batches differ from those of an earlier pass or of the
            checkpoint.

    Examples:
        >>> import jaxsl as sl
        >>> def batches():
        ...     yield [[0], [1]], [1, 3]
        ...     yield [[2]], [5]
        >>> result = sl.scale.fit_stream(sl.LinearRegression(), batches, progress=False)
        >>> print(f"{result.params.intercept:.3f} + {result.params.coef[0]:.3f} x")
        1.000 + 2.000 x
    """
    _require_streamable(model)
    if not callable(batches):
        raise TypeError(
            "batches must be a function that returns a fresh iterator, as it may be read more "
            f"than once, not a {type(batches).__name__}. For a list, pass lambda: iter(the_list)."
        )
    model = checked(model, np.dtype(jax.dtypes.canonicalize_dtype(float)))
    fittable(model, None)  # type: ignore[arg-type]  # The data matters only to a traced model.
    saved = Checkpoint(checkpoint, model)
    progress_so_far = saved.load()
    reader = BatchReader(model, classes, progress_so_far.layout)
    run = _Run(model, batches, reader, saved, progress_so_far)
    bar = tqdm(desc="pass 1", unit=" rows", unit_scale=True, disable=not progress)
    with bar:
        result = run.as_fit(run.finish(bar))
    raise_if_invalid(result)
    warn_unless_converged(result.info, result.model)
    return result


@dataclass
class _Run:
    model: Model
    batches: Callable[[], Iterable[Any]]
    reader: BatchReader
    checkpoint: Checkpoint
    progress: Progress

    def finish(self, bar: tqdm) -> Answer:
        progress = self.progress
        while True:
            bar.set_description_str(f"pass {progress.n_passes + 1}", refresh=False)
            bar.reset(progress.layout.n_rows if progress.has_ended and progress.layout else None)
            self._read_pass(bar)
            progress.end_pass(self.model)
            self.checkpoint.save(progress)
            if (answer := progress.conclude(self.model)) is not None:
                return answer
            self.checkpoint.save(progress)

    def as_fit(self, answer: Answer) -> Fit:
        layout = self.progress.layout
        params, info, state = answer.solution
        assert layout is not None
        return Fit(
            jax.device_put(checked(self.model, layout.dtype)),
            params,
            info,
            self.reader.schema,
            _labels=layout.labels,
            _state=state,
            _origin=jax.device_put(answer.origin),
            _used_weights=self.progress.used_weights,
            _used_offset=layout.offset_shape is not None,
        )

    def _read_pass(self, bar: tqdm) -> None:
        """Batches that a checkpoint already covers are read too, to be sure of the source."""
        progress = self.progress
        count = 0
        for number, batch in self._numbered_batches():
            if number >= progress.n_known and not progress.has_ended:
                with _naming(number):
                    progress.meet(self.model, batch)
            elif number >= progress.n_known:
                self._refuse_source(f"it had {progress.n_known} batches, and now has more")
            elif not progress.has_seen(number, batch):
                self._refuse_source(f"batch {number} holds other rows than it did")
            if number >= progress.n_done:
                progress.take(self.model, batch)
                self.checkpoint.save_if_due(progress)
            bar.update(len(batch.y))
            count += 1
        if count < progress.n_known:
            hint = ", as when batches() returns an exhausted iterator" if count == 0 else ""
            self._refuse_source(f"it had {progress.n_known} batches, and now has {count}{hint}")

    def _numbered_batches(self) -> Iterator[tuple[int, Batch]]:
        source = self.batches()
        done_before = self.progress.n_done
        if not isinstance(source, Iterable):
            raise TypeError(f"batches() must return an iterator, not {type(source).__name__}.")
        items = iter(source)
        for number in itertools.count():
            try:
                if (item := next(items, _END)) is _END:
                    return
                with _naming(number):
                    batch = self.reader.read(item)
            except BaseException as error:
                # Between batches the totals are whole, and so worth keeping.
                if self.progress.n_done > done_before:
                    self.checkpoint.save(self.progress)
                error.add_note(f"fit_stream was reading batch {number}, counting from 0.")
                raise
            yield number, batch

    def _refuse_source(self, difference: str) -> NoReturn:
        if self.checkpoint.resumed:
            raise ValueError(
                f"The source has changed, or the checkpoint {self.checkpoint.path} is from "
                f"another source: {difference}. Pass the same batches to resume, or another path "
                "to start afresh."
            )
        raise ValueError(
            f"The source changed between passes: {difference}. Each call of batches() must give "
            "the same batches in the same order, so turn off any shuffling."
        )


@contextlib.contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In batch {number}: {error}") from error


def _require_streamable(model: Any) -> None:
    require_model(model)
    if is_traced(model):
        raise TypeError("fit_stream runs on the host; call it outside jit, vmap and grad.")
    if isinstance(model, LDA | QDA):
        return
    if type(model).fit is not Linear.fit or not model.loss.smooth:
        name = type(model.loss if type(model).fit is Linear.fit else model).__name__
        raise TypeError(
            f"fit_stream serves linear models with a smooth loss, LDA and QDA, not {name}. Use "
            "one of those (Huber and SquaredHinge are smooth), or fit on rows that fit in memory."
        )
    require_known(model.loss, "fit_stream")
    if model.reads_terms:
        raise TypeError("fit_stream takes numbers or arrays for l2 and l1, and no other penalty.")
    if model.loss.score_names:
        raise TypeError(f"fit_stream does not serve {type(model.loss).__name__}; use fit.")
    solver = model.solver or Auto()
    require_served(model.loss, solver, has_l1=model.l1 is not None)
    finds_minimum = isinstance(solver, Auto | Newton | LBFGS) and not solver.history
    if not model.loss.is_quadratic and not finds_minimum:
        raise TypeError(
            "fit_stream takes steps of its own, one for each pass, and keeps no history; leave "
            "the solver out, or set limits with Auto(max_iter=, tol=)."
        )
