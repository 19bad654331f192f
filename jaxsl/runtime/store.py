"""The folder of kept programs. Whatever goes wrong with it costs a compilation, and no error."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

MAX_BYTES = 10**9
# Entries, and those being written. Nothing else in the folder is ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.program.*")


def folder() -> Path | None:
    chosen = os.environ.get("JAXSL_CACHE")
    # Elsewhere a folder's mode does not tell who can write to it.
    if os.name != "posix" or (chosen and chosen.lower() == "off"):
        return None
    return Path(os.path.expanduser(chosen)) if chosen else user_cache_path("jaxsl")


def read(key: bytes) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _path(key)
        with path.open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            checksum, content = file.read(32), file.read()
        if checksum == _checksum(key, content):
            with contextlib.suppress(OSError):
                os.utime(path)  # So that it is the last to be dropped.
            return content
    return None


def write(key: bytes, content: bytes) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        path = _path(key)
        _make_room(path.parent, len(content) + 32)
        descriptor, draft = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        cleanup.callback(Path(draft).unlink, missing_ok=True)
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(draft, path)


def masked(key: bytes, content: bytes) -> bytes:
    """Its own inverse. What it hides can be read only by one who knows all that the key holds."""
    stream = hashlib.shake_256(key).digest(len(content))
    return (int.from_bytes(content) ^ int.from_bytes(stream)).to_bytes(len(content))


def _path(key: bytes) -> Path:
    if (home := folder()) is None:
        raise FileNotFoundError
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(home.stat())
    return home / f"{hashlib.sha256(key).hexdigest()}.program"


def _require_private(stat: os.stat_result) -> None:
    """An entry is machine code, so whoever can write one can run anything."""
    if stat.st_mode & 0o022 or stat.st_uid != os.geteuid():
        raise PermissionError


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest()


def _make_room(home: Path, n_bytes: int) -> None:
    entries = []
    for entry in os.scandir(home):
        with contextlib.suppress(FileNotFoundError):  # Another process has dropped it.
            if _OWN_FILE.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    if n_bytes > MAX_BYTES:
        raise OSError
    for _, size, path in sorted(entries, reverse=True):
        n_bytes += size
        if n_bytes > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
