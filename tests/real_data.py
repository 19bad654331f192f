"""Data sets that come in two parts, each as `(X, y), (X_test, y_test)`."""

import numpy as np

from tests.support import data_path, read_csv


def vowel():
    tables = [read_csv(f"vowel/{part}.csv") for part in ("train", "test")]
    return [(table.drop(columns="y").to_numpy(), table["y"].to_numpy()) for table in tables]


def mnist():
    with np.load(data_path("mnist/mnist.npz")) as arrays:
        return [(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
