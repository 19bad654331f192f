"""Handwritten digits for the examples."""

import os
from pathlib import Path

import numpy as np


def load_digits():
    """Images and labels: MNIST if JAXSL_DATA has it, and scikit-learn's small digits if not."""
    folder = Path(os.environ.get("JAXSL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if (path := folder / "mnist" / "mnist.npz").exists():
        with np.load(path) as arrays:
            return arrays["x_train"], arrays["y_train"]
    from sklearn import datasets

    digits = datasets.load_digits()
    return digits.images, digits.target
