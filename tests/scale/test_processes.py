import contextlib
import json
import socket
import subprocess
import threading

import numpy as np
import pytest
import statsmodels.api as sm

from tests.scale.in_two_processes import rows_of
from tests.scale.workers import start
from tests.support import assert_close

PATIENCE = 300


@contextlib.contextmanager
def running(address, process):
    with start("in_two_processes", address, process, stdout=subprocess.PIPE) as worker:
        watchdog = threading.Timer(PATIENCE, worker.kill)
        watchdog.start()
        try:
            yield worker
        finally:
            watchdog.cancel()
            worker.kill()


def read_report(worker):
    return json.loads(next(line for line in worker.stdout if line.startswith("report "))[7:])


@pytest.mark.slow
def test_two_processes_match_one_and_neither_outlives_the_other():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with running(address, 0) as survivor, running(address, 1) as victim:
        first, second = read_report(survivor), read_report(victim)
        assert survivor.poll() is None
        victim.kill()
        assert survivor.wait(timeout=60) != 0

    assert first.pop("short") == f"shard failed on process 1, with ValueError: {second['short']}"
    assert "50 rows, but y has shape (49,)" in second.pop("short")
    assert first == second
    assert "process 1 has X float32[2]" in first["narrow"]
    assert "row 302, column 2 is nan" in first["nan"]

    X, y, labels, offset = map(np.concatenate, zip(rows_of(0), rows_of(1), strict=True))
    whole = sm.OLS(y - offset, sm.add_constant(X)).fit(cov_type="HC1")
    assert (first["n"], first["classes"]) == (351, [1, 2, 3])
    assert_close(first["coef"], whole.params)
    assert_close(first["se"], whole.bse, floor=0)

    means = np.array([X[labels == k].mean(axis=0) for k in (1, 2, 3)])
    variances = np.sum((X - means[labels - 1]) ** 2, axis=0) / (351 - 3)
    scores = np.log(np.bincount(labels)[1:]) - np.sum((X[:, None] - means) ** 2 / variances, 2) / 2
    assert_close(first["means"], means)
    assert first["right"] == np.sum(scores.argmax(axis=1) + 1 == labels)
