"""Writes that leave either the old file or the whole new one."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def make_folder(name: str, folder: Path) -> None:
    """Finds out before any work that the argument `name` leads where nothing can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"{name}: got {folder}, wanted a writable folder ({error.strerror})"
        raise OSError(message) from None


def prepare_file(name: str, path: Path) -> None:
    """`make_folder`, for an argument that names a file."""
    if path.is_dir():
        raise IsADirectoryError(f"{name}: got the folder {path}, wanted a file")
    make_folder(f"{name}'s folder", path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path beside `path`, which takes its place if the block ends normally."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: got a folder, wanted the path of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
