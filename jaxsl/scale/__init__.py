"""Data that is sparse, spread over devices, or larger than memory."""

from jaxsl.scale.sparse_input import sparse

__all__ = ["sparse"]
