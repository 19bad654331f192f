"""One of the processes that `test_processes.py` starts: it reports, and then fits until it dies."""

import json
import sys

import jax
import numpy as np

import jaxsl as sl

MODEL = sl.LinearRegression()


def rows_of(process):
    """The processes differ in their numbers of rows, and share only one class."""
    rng, n = np.random.default_rng(process), (301, 50)[process]
    labels = 1 + process + np.arange(n) % 2
    X = rng.normal(size=(n, 3)) + labels[:, None]
    return X, X @ [1.0, -2.0, 0.0] + rng.normal(size=n), labels, rng.normal(size=n)


def analyse(X, y, weight, labels, offset):
    given = {"sample_weight": weight, "offset": offset}
    result = sl.fit(MODEL, X, y, **given)
    table = sl.inference.summary(result, X, y, **given, cov="HC1")
    lda = sl.fit(sl.LDA(diagonal=True), X, labels, sample_weight=weight)
    figures = {"coef": table.coef, "se": table.se, "n": table.n_obs, "classes": lda.classes}
    figures["means"] = lda.params.means
    figures["right"] = jax.jit(lambda a, b, w: w @ (a == b))(sl.predict(lda, X), labels, weight)
    return {name: np.asarray(figure).tolist() for name, figure in figures.items()}


def refusal(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)


def refusals(process):
    """In each, only process 1 is at fault."""
    X, y, _, _ = rows_of(process)

    def fit(X, y):
        X, y, weight = sl.scale.shard(X, y)
        sl.fit(MODEL, X, y, sample_weight=weight)

    return {
        "short": refusal(lambda: sl.scale.shard(X, y[process:])),
        "narrow": refusal(lambda: sl.scale.shard(X[:, process:], y)),
        "nan": refusal(lambda: fit(X * [1, 1, np.nan if process else 1], y)),
    }


def main(address, process):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=5,
    )
    report = refusals(process)
    arrays = sl.scale.shard(*rows_of(process))
    print("report", json.dumps(report | analyse(*arrays)), flush=True)
    while True:
        analyse(*arrays)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
