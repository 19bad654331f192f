"""Two processes on loopback, each with rows of its own, reach the fit of one that has them all."""

import socket
import subprocess
import sys

import jax
import numpy as np

import jaxsl as sl

MODEL = sl.LogisticRegression()
SIZES = 700, 301


def rows_of(process):
    rng = np.random.default_rng(process)
    X = rng.normal(size=(SIZES[process], 3))
    return X, X @ [1.0, -2.0, 0.0] + rng.logistic(size=len(X)) > 0


def report(who, X, y, weight=None):
    result = sl.fit(MODEL, X, y, sample_weight=weight)
    table = sl.inference.summary(result, X, y, sample_weight=weight)
    terms = (
        f"{coef:.4f} ({se:.4f})"
        for coef, se in zip(*jax.device_get((table.coef, table.se)), strict=True)
    )
    print(f"{who:12}n = {table.n_obs:.0f}  {'  '.join(terms)}", flush=True)


def work(address, process):
    jax.distributed.initialize(
        address,
        num_processes=len(SIZES),
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        # If one process dies, these bound how long the other waits for it.
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=20,
    )
    report(f"process {process}", *sl.scale.shard(*rows_of(process)))


def launch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(process)])
        for process in range(len(SIZES))
    ]
    codes = [worker.wait() for worker in workers]
    if any(codes):
        sys.exit(f"The processes ended with {codes}.")
    report("alone", *map(np.concatenate, zip(rows_of(0), rows_of(1), strict=True)))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Two processes cannot share one accelerator.
    work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else launch()
