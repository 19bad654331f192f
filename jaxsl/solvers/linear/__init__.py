"""Methods that use the structure of a loss on linear scores."""
