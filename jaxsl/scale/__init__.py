"""The same models where the data is larger than memory."""

from jaxsl.scale.stream.fitting import fit_stream

__all__ = ["fit_stream"]
