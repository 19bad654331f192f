"""Data that is sparse, spread over devices or larger than memory, and the limit on memory."""

from jaxsl.runtime.limits import memory_limit
from jaxsl.scale.sharding import shard
from jaxsl.scale.sparse_input import sparse
from jaxsl.scale.stream.fit import fit_stream

__all__ = ["fit_stream", "memory_limit", "shard", "sparse"]
