"""The models. Each is known to the rest of the library by the `Model` protocol alone."""
