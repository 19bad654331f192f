"""Newton's method: one driver, and the ways of finding its step."""
