"""Compiled code on disk. A cache that is damaged or cannot be written costs a recompile and nothing else."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 3600


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nbkern")
    return Path(os.environ.get("NBKERN_CACHE_DIR") or default)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed as it writes leaves its partial file."""
    for path in folder.glob(f"{tempfile.gettempprefix()}*{_PARTIAL}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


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
        _remove_abandoned(path.parent)
        # Renaming is atomic, so another process sees all of the file or none of it.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_PARTIAL) as partial:
            partial.write(content + _checksum(name, content))
            partial.flush()
            os.replace(partial.name, path)
    return content
