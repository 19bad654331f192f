"""Seeded data for the benchmarks."""

import numpy as np
from scipy.special import expit


def correlated_columns(rng, *shape):
    """Float32 normal columns with correlations 0.9^|i-j|."""
    index = np.arange(shape[-1])
    root = np.linalg.cholesky(0.9 ** np.abs(index[:, None] - index)).astype(np.float32)
    return rng.standard_normal(shape, np.float32) @ root.T


def logistic_data(*shape, seed=0):
    rng = np.random.default_rng(seed)
    X = correlated_columns(rng, *shape)
    coef = rng.standard_normal(shape[-1]) / np.sqrt(shape[-1])
    return X, (rng.random(shape[:-1]) < expit(X @ coef.astype(np.float32) + 0.3)).astype(np.int32)
