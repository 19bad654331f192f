"""The MNIST digits of LeCun, Cortes and Burges, from the folder that JAXSL_DATA names."""

import numpy as np

from tests.support import DATA

PATH = DATA / "mnist" / "mnist.npz"
MISSING = f"skipped: there is no {PATH}; set JAXSL_DATA to the folder of real data"


def load_mnist(*, flat=False):
    """`(X, y), (X_test, y_test)`, with float32 grey levels from 0 to 255."""
    shape = (-1, 784) if flat else (-1, 28, 28)
    with np.load(PATH) as arrays:
        return [
            (
                arrays[f"x_{part}"].astype(np.float32).reshape(shape),
                arrays[f"y_{part}"].astype(np.int32),
            )
            for part in ("train", "test")
        ]
