"""Sources for fit_stream."""

import itertools

import numpy as np

import jaxsl as sl


class Source:
    """Rows cut into uneven batches, an empty one among them. It counts what is asked of it."""

    def __init__(self, X, y, cuts=(0.001, 0.001, 0.13, 0.5, 0.52, 0.9), **others):
        ends = [0, *(round(cut * len(X)) for cut in cuts), len(X)]
        self.batches = [
            {name: rows[start:end] for name, rows in dict(X=X, y=y, **others).items()}
            for start, end in itertools.pairwise(ends)
        ]
        self.n_passes = self.n_served = 0
        self.fails_after = None

    def __call__(self):
        self.n_passes += 1
        for batch in self.batches:
            if self.n_served == self.fails_after:
                raise KeyboardInterrupt
            self.n_served += 1
            yield batch


def fit_stream(model, source, **options):
    """With no progress bar, and taking a list of batches too."""
    batches = source if callable(source) else lambda: iter(source)
    return sl.scale.fit_stream(model, batches, progress=False, **options)


def logistic_rows(rng, n_rows=40_000):
    """Three columns, the last a rare indicator, sorted by label. More than the sample holds."""
    X = np.c_[rng.normal(size=(n_rows, 2)), rng.random(n_rows) < 1e-3]
    y = X @ [1, -2, 3] - 2 + rng.logistic(size=n_rows) > 0
    order = np.argsort(y, kind="stable")
    return X[order], y[order]
