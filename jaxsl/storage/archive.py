"""The .npz container: written whole or not at all, and measured before it is unpacked."""

import contextlib
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

DESCRIPTION = "jaxsl"
# NumPy's kinds of dtype.
NUMBERS = "biufc"
MAX_DESCRIPTION_BYTES = 2**25
MAX_MEMBERS = 100_000
# `save` never compresses. A small file that something else has packed again still loads.
_MAX_EXPANSION_BYTES = 2**25
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, ValueError)


class Unreadable(ValueError):
    """Why a file cannot be loaded, as the rest of a sentence that starts with its name."""


def damaged(detail: object) -> Unreadable:
    return Unreadable(f"is damaged or truncated ({str(detail)[:200]}). Copy or save it again.")


def write(path: Path, description: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    text = json.dumps(description, allow_nan=False, separators=(",", ":")).encode()
    if len(text) > MAX_DESCRIPTION_BYTES or len(arrays) >= MAX_MEMBERS:
        raise ValueError(
            f"This fit has {len(arrays):,} arrays and {len(text):,} bytes of names and settings; a "
            f"file holds fewer than {MAX_MEMBERS:,} and at most {MAX_DESCRIPTION_BYTES:,}."
        )
    write_arrays(path, {DESCRIPTION: np.frombuffer(text, np.uint8), **arrays})


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # No clock and no platform, so that one fit always gives the same bytes.
            member = zipfile.ZipInfo(f"{name}.npy")
            member.create_system = 3
            member.file_size = array.nbytes
            with archive.open(member, "w") as stream:
                portable = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
                npy.write_array(stream, portable, (1, 0), allow_pickle=False)


def read(path: Path, max_bytes: float) -> tuple[Any, dict[str, np.ndarray]]:
    """The description, and the arrays by name."""
    arrays = read_arrays(path, max_bytes, needed=DESCRIPTION)
    try:
        return json.loads(arrays.pop(DESCRIPTION).tobytes().decode()), arrays
    except (ValueError, RecursionError) as error:
        raise damaged(error) from error


def read_arrays(
    path: Path, max_bytes: float, needed: str, kinds: str = NUMBERS
) -> dict[str, np.ndarray]:
    """The arrays by name, of which `needed` describes the rest. Each is of one of the `kinds`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes:
            raise Unreadable(
                f"is too large: it has {size:,} bytes, and max_bytes is {int(max_bytes):,}. If "
                "you trust it, raise max_bytes."
            )
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise Unreadable("is not a fit that jaxsl.save wrote: it is not an .npz file.")
        try:
            return _unpack(file, min(max_bytes, size + _MAX_EXPANSION_BYTES), needed, kinds)
        except Unreadable:
            raise
        except _ZIP_ERRORS as error:
            raise damaged(error) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {str(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save {str(path)!r}: it exists, and is not a plain file.")
    prefix = f".jaxsl-{zlib.crc32(os.fsencode(target.name)):08x}-"
    draft = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except FileNotFoundError:
        # A save to the same path that ended meanwhile has removed this draft, and superseded it.
        if not target.exists():
            raise
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    # A process that was killed while saving left its draft.
    for abandoned in target.parent.glob(f"{prefix}*.tmp"):
        with contextlib.suppress(OSError):
            abandoned.unlink()


def _unpack(file: IO[bytes], max_bytes: float, needed: str, kinds: str) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if needed not in members:
            raise Unreadable("is not a fit that jaxsl.save wrote: it has no description.")
        _check_memory(members, max_bytes, needed)
        return {name: _read_array(archive, member, kinds) for name, member in members.items()}


def _check_memory(members: dict[str, zipfile.ZipInfo], max_bytes: float, needed: str) -> None:
    total = sum(member.file_size for member in members.values())
    if total > max_bytes:
        raise Unreadable(
            f"is too large: it would unpack to {total:,} bytes, and may take {int(max_bytes):,}. "
            "jaxsl.save does not compress, so it did not write this file as it stands."
        )
    # The array's own header takes some bytes too.
    if members[needed].file_size > MAX_DESCRIPTION_BYTES + 128 or len(members) > MAX_MEMBERS:
        raise Unreadable(
            f"is too large: a description has at most {MAX_DESCRIPTION_BYTES:,} bytes, and a file "
            f"at most {MAX_MEMBERS:,} arrays."
        )


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, kinds: str) -> np.ndarray:
    # zipfile bounds what these two methods give out, and not the others.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not is_bounded or member.flag_bits & 1:
        raise damaged(f"{member.filename} is encrypted, or packed by an unusual method")
    with archive.open(member) as stream:
        _require_honest_header(stream, member, kinds)
    with archive.open(member) as stream:
        array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _require_honest_header(stream: IO[bytes], member: zipfile.ZipInfo, kinds: str) -> None:
    """NumPy allocates whatever a header claims, before it reads any data."""
    try:
        version = npy.read_magic(stream)
        shape, _, dtype = npy.read_array_header_1_0(stream)
    except Exception as error:  # NumPy lets its parser's many errors through.
        raise damaged(f"{member.filename} has no array header: {error}") from error
    if version != (1, 0) or dtype.kind not in kinds:
        raise damaged(f"{member.filename} holds something other than numbers")
    claimed = math.prod(shape) * dtype.itemsize
    held = member.file_size - stream.tell()
    if claimed != held or not all(0 <= length < 2**48 for length in shape):
        raise damaged(f"{member.filename} claims shape {shape}, but holds {held:,} bytes")
