"""Settings that hold within a `with` block, and are part of the key of jit's cache.

Making one changes that key for every function, so all are made here, when jaxsl is imported.
"""

import jax

# Whether programs are traced without their fallbacks.
fallbacks_left_out = jax.make_user_context(False)
# Whether a fit outside every transform is being traced.
for_one_eager_fit = jax.make_user_context(False)
# The most bytes that one piece of work may take on a device, if the user has said.
byte_limit = jax.make_user_context(None)
# The device that a verb's data has been put on, if it has.
data_device = jax.make_user_context(None)
# Whether the program being traced is the library's own, for a CPU, and so cannot be exported.
is_for_cpu = jax.make_user_context(False)

ALL = fallbacks_left_out, for_one_eager_fit, byte_limit, data_device, is_for_cpu
