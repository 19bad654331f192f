"""Timing, memory and the table that compares them."""

import gc
import os
import re
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxsl.runtime.compiling import forget_programs


@dataclass
class Timing:
    """`first` is the first call, with an empty cache, and `seconds` is the second."""

    name: str
    is_ours: bool
    seconds: float
    first: float
    peak_bytes: int
    error: float
    accurate: bool


def ours(name, run, error, tolerance):
    """Time `run()`. `error(answer)` must be at most `tolerance` for the time to count."""
    forget_programs()
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, JAXSL_CACHE=empty):
        return _measure(name, True, run, error, tolerance)


def peer(name, run, error, tolerance, settings=(None,), scale=1):
    """Time `run(setting)` at the first, loosest setting that is accurate.

    A loop that is too slow to run whole is run in part, and its time multiplied by `scale`.
    """
    with warnings.catch_warnings(action="ignore"):
        for setting in settings:
            label = name if setting is None else f"{name}, {setting}"
            timing = _measure(label, False, lambda s=setting: run(s), error, tolerance)
            if timing.accurate:
                break
    timing.first *= scale
    timing.seconds *= scale
    return timing


def largest_difference(reference):
    return lambda answer: float(np.abs(np.asarray(answer) - reference).max())


def in_reads(timing, X):
    product, vector = jax.jit(jax.numpy.matmul), jax.numpy.ones(X.shape[1])
    read = ours("", lambda: product(X, vector), lambda _: 0, 0)
    return f"the fit takes as long as {timing.seconds / read.seconds:.1f} products X @ w"


def fastest_peer(rows):
    """Of those that are accurate enough, or None."""
    peers = [row for row in rows if isinstance(row, Timing) and row.accurate and not row.is_ours]
    return min(peers, key=lambda timing: timing.seconds, default=None)


def report(rows):
    """Print timings against the fastest peer, then any dicts as a table, then any plain notes."""
    timings = [row for row in rows if isinstance(row, Timing)]
    best = fastest_peer(rows)
    if timings:
        print(f"  {'':44}{'first':>9}{'second':>9}{'peak MB':>9}{'error':>9}")
    for timing in timings:
        verdict = "" if timing.accurate else "not accurate enough"
        if timing.is_ours and timing.accurate and best:
            ratio = best.seconds / timing.seconds
            verdict = f"{ratio:.2f}x the best peer" + (", a LOSS" if ratio < 1 else "")
        print(
            f"  {timing.name:44}{timing.first:9.2f}{timing.seconds:9.4f}"
            f"{timing.peak_bytes / 1e6:9.0f}{timing.error:9.1e}  {verdict}"
        )
    if table := [row for row in rows if isinstance(row, dict)]:
        lines = [list(table[0]), *(list(row.values()) for row in table)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  " + "  ".join(map(str.ljust, line, widths)))
    for note in (row for row in rows if isinstance(row, str)):
        print(f"  {note}", flush=True)


def _measure(name, is_ours, run, error, tolerance):
    first, answer = timed(run)
    missed = error(answer)
    del answer
    if missed > tolerance and not is_ours:
        return Timing(name, is_ours, first, first, 0, missed, False)
    peak, (second, _) = peak_memory(lambda: timed(run))
    # A peer has nothing to compile, so it gets the better of its two calls.
    seconds = second if is_ours else min(first, second)
    return Timing(name, is_ours, seconds, first, peak, missed, missed <= tolerance)


def timed(run):
    start = time.perf_counter()
    answer = jax.block_until_ready(run())
    return time.perf_counter() - start, answer


def peak_memory(run):
    """The most that the process's resident memory rises during `run`, as Linux records it.

    A thread that sampled it would take a core from the work that is being timed.
    """
    gc.collect()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    except OSError:
        return 0, run()
    before, answer = _resident_peak(), run()
    return _resident_peak() - before, answer


def _resident_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
