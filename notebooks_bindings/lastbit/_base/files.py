"""Writes that leave either the old file or the whole new one."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .host import unwinding_on_signals


def make_folder(name: str, folder: Path) -> None:
    """Finds out before any work that the argument `name` leads where nothing can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"{name}: got {folder}, wanted a writable folder ({error.strerror})"
        raise OSError(message) from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device, or a name such as /dev/stdout for a file that is open already."""
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
        return path.exists()
    return path.exists() and not path.is_file()


def prepare_file(name: str, path: Path) -> None:
    """`make_folder`, for an argument that names a file."""
    if path.is_dir():
        raise IsADirectoryError(f"{name}: got the folder {path}, wanted a file")
    if not _is_stream(path):
        make_folder(f"{name}'s folder", (path.resolve() if path.is_symlink() else path).parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, whose contents become those of `path` if the block ends normally.

    A link is followed, a file keeps its permissions, and a pipe or a device is written to.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path}: got a folder, wanted the path of a file")
    stream, target = _is_stream(path), path.resolve()
    folder = Path(tempfile.gettempdir()) if stream else target.parent
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.part"
    with unwinding_on_signals():
        try:
            yield scratch
            if stream:
                with path.open("ab") as sink:
                    sink.write(scratch.read_bytes())
            else:
                if target.exists():
                    shutil.copymode(target, scratch)
                os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
