"""Penalties whose strengths maximise the marginal likelihood: smooths and random effects."""
