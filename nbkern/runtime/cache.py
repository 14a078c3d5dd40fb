"""Compiled code on disk. A cache that is damaged or cannot be written costs a recompile and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nbkern")
    return Path(os.environ.get("NBKERN_CACHE_DIR") or default)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build()` gives, from the file `name` if an earlier run left it whole."""
    path = directory() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content = stored[:-_CHECKSUM_BYTES]
        if stored[-_CHECKSUM_BYTES:] == _checksum(name, content):
            return content
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so another process sees all of the file or none of it.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial") as partial:
            partial.write(content + _checksum(name, content))
            partial.flush()
            os.replace(partial.name, path)
    return content
