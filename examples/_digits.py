"""Handwritten digits for the examples."""

import numpy as np
from _data import DATA


def load_digits():
    """Images and labels: MNIST if JAXSL_DATA has it, and scikit-learn's small digits if not."""
    if (path := DATA / "mnist" / "mnist.npz").exists():
        with np.load(path) as arrays:
            return arrays["x_train"], arrays["y_train"]
    from sklearn import datasets

    digits = datasets.load_digits()
    return digits.images, digits.target
