"""Data that is spread over devices, and the limit on memory."""

from jaxsl.core.limits import memory_limit
from jaxsl.scale.sharding import shard

__all__ = ["memory_limit", "shard"]
