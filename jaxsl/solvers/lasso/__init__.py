"""A smooth loss on linear scores, plus an L1 penalty."""
