"""Smooths and random effects, beside lme4 and mgcv where R is installed."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxsl as sl
from benchmarks._harness import Timing, ours
from tests.support import read_csv

_SCRIPT = """
suppressMessages({{library(lme4); library(mgcv)}})
d <- read.csv("{path}")
seconds <- system.time(answer <- suppressMessages({{{code}}}))[["elapsed"]]
cat("[", paste(c(seconds, answer), collapse = ","), "]")
"""


def in_r(name, frame, code, scale=1):
    """R's timing of `code` on the table `d`, less starting and reading, and its answer."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "rows.csv"), index=False)
        script = _SCRIPT.format(path=path.as_posix(), code=code)
        output = subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout
    seconds, *answer = json.loads(output)
    return Timing(name, False, scale * seconds, scale * seconds, 0, 0, True), np.array(answer)


def needing_r(case):
    @functools.wraps(case)
    def run():
        return case() if shutil.which("Rscript") else ["It needs R, with lme4 and mgcv."]

    return run


@needing_r
def crossed():
    """InstEval, 73,421 rows, with factors of 2,972, 1,128 and 14 levels; their sds within 0.1%."""
    frame, formula = read_csv("mixed/insteval.csv"), "y ~ service + (1 | s) + (1 | d) + (1 | dept)"
    theirs, sds = in_r("lmer", frame, f"as.data.frame(VarCorr(lmer({formula}, d)))$sdcor[1:3]")

    def error(result):
        found = [result.params.random[name].sd[0] for name in ("s", "d", "dept")]
        return np.abs(np.array(found) / sds - 1).max()

    yield ours("jaxsl", lambda: sl.fit(sl.LinearRegression(), frame, formula), error, 1e-3)
    yield theirs


@needing_r
def smooths():
    """Five smooths, logistic, 200,000 rows; scores within 0.05 of gam's errors."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((200_000, 5)), columns=list("abcde"))
    a, b, c, d, _ = frame.to_numpy().T
    frame["y"] = 1 * (
        rng.random(len(a)) < expit(np.sin(6 * a) + 2 * b**2 + np.abs(c - 0.4) + d - 1)
    )
    formula = "y ~ " + " + ".join(f"s({name}, bs='cr')" for name in "abcde")
    scores = "unlist(predict({}, d[1:200, ], se.fit = TRUE))"
    gam, answer = in_r("gam", frame, scores.format(f"gam({formula}, binomial, d, method = 'REML')"))
    bam, _ = in_r("bam", frame, scores.format(f"bam({formula}, binomial, d, discrete = TRUE)"))

    def error(result):
        return np.abs(
            (sl.decision_function(result, frame[:200]) - answer[:200]) / answer[200:]
        ).max()

    found = ours("jaxsl", lambda: sl.fit(sl.LogisticRegression(), frame, formula), error, 0.05)
    yield from (found, gam)
    yield f"bam with discrete=TRUE, which rounds the columns: {bam.seconds / found.seconds:.2f}x"


@needing_r
def many_responses():
    """2,000 responses on 500 rows in 50 groups; the peer's loop is timed on the first 100."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=500), "g": np.arange(500) // 10})
    effects = rng.normal(size=(2000, 50)) * rng.uniform(0.3, 2, (2000, 1))
    Y = np.float32(frame["x"].to_numpy() + effects[:, frame["g"]] + rng.normal(size=(2000, 500)))
    first = frame.join(pd.DataFrame(Y[:100].T).add_prefix("y"))
    loop = "sapply(3:102, function(k) sqrt(VarCorr(lmer(d[[k]] ~ x + (1 | g), d))$g[1]))"
    theirs, sds = in_r("lmer loop", first, loop, scale=20)
    model = sl.Pipeline([sl.features.Formula("x + (1 | g)")], sl.LinearRegression())

    def error(results):
        return np.abs(results.params.random["g"].sd[:100, 0] - sds).max()

    yield ours("vmap", lambda: jax.vmap(lambda y: sl.fit(model, frame, y))(Y), error, 1e-3)
    yield theirs


def growth():
    """`x + (1 | large) + (1 | small)`, where the small factor has 50 levels."""
    model = sl.Pipeline(
        [sl.features.Formula("x + (1 | large) + (1 | small)")], sl.LinearRegression()
    )
    for n_rows, n_levels in (200_000, 5_000), (2_000_000, 5_000), (200_000, 50_000):
        rng = np.random.default_rng(0)
        large, small = rng.integers(n_levels, size=n_rows), rng.integers(50, size=n_rows)
        frame = pd.DataFrame({"x": rng.normal(size=n_rows), "large": large, "small": small})
        y = np.float32(rng.normal(size=n_levels)[large] + np.sin(small) + rng.normal(size=n_rows))
        program = jax.jit(lambda y, frame=frame: sl.fit(model, frame, y).params).lower(y).compile()
        scratch = program.memory_analysis().temp_size_in_bytes
        yield f"{n_rows:,} rows, {n_levels:,} levels: {scratch / 1e6:,.0f} MB of scratch"


CASES = [crossed, smooths, many_responses, growth]
