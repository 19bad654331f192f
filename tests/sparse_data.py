"""Sparse matrices for tests and benchmarks."""

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from tests.support import data_path, read_csv


def documents(rng, n_rows, n_columns, per_row):
    """Word counts, where a word's frequency falls as the reciprocal of its rank."""
    ranks = (n_columns ** rng.random(n_rows * per_row)).astype(np.int32) - 1
    words = rng.permutation(n_columns).astype(np.int32)[ranks]
    starts = np.arange(0, len(words) + 1, per_row, dtype=np.int32)
    X = sparse.csr_array((np.ones(len(words), np.float32), words, starts), (n_rows, n_columns))
    X.sum_duplicates()
    return X


def a9a():
    paths = (data_path(f"a9a/{part}.svm") for part in ("train", "test"))
    return [load_svmlight_file(path, n_features=123) for path in paths]


def sms_spam():
    y = np.where(read_csv("sms_spam/sms.csv")["label"] == "spam", 1, -1)
    train, test = (sparse.load_npz(data_path(f"sms_spam/x_{p}.npz")) for p in ("train", "test"))
    return [(train, y[:4000]), (test, y[4000:])]
