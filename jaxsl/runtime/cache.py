"""JAX's own cache, for the user's own programs."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from platformdirs import user_cache_path


def enable_cache(path: str | os.PathLike[str] | None = None) -> Path:
    """Turn on JAX's persistent cache, so that a later process need not compile your own `jit`.

    jaxsl keeps its own programs without this. It changes JAX's settings for the whole process. JAX
    trusts what it finds in the folder, so use one that no one else can write to. The folder has no
    limit of size, and may be deleted at any time.

    Args:
        path: the folder, which is made if need be. By default, `jaxsl` in the user's cache folder.

    Returns:
        The folder.

    Examples:
        >>> import jaxsl as sl
        >>> folder = sl.enable_cache()  # doctest: +SKIP
    """
    folder = user_cache_path("jaxsl") if path is None else Path(path).expanduser().absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # By default JAX keeps only the programs that took a second, and most of ours take less.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # JAX decides at its first compilation whether there is a cache, and where.
    compilation_cache.reset_cache()
    return folder
