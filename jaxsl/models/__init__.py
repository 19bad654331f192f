"""The models. Each is known to the rest of the library as a `core.model.Model`."""
