"""Runs exported programs in the process of the `serve` fixture, which has no jaxsl."""

import sys

import jax
import numpy as np
from jax import export


def forbid_jaxsl():
    assert "jaxsl" not in sys.modules
    sys.modules["jaxsl"] = None


def call(serialised, *arrays):
    with jax.enable_x64(arrays[0].dtype == np.float64):
        return np.asarray(export.deserialize(serialised).call(*arrays))
