"""Writing a file without destroying or exposing the one that it replaces."""

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that a write would replace, or an error if it must not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot save to {path}, which is a folder or a device: give a file's name.")
    # A rename needs no leave to write the file itself, and nor does root.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"Cannot save to {path}, which is read-only: give another path, or make it writable.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot save to {path}: the folder {target.parent} is read-only.")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which takes the file's place once it is whole. It has the file's permissions throughout."""
    target = writable(path)
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        if target.exists():
            _copy_permissions(target, draft)
        yield draft
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, draft: Path) -> None:
    old, new = source.stat(), draft.stat()
    for owner, group in {(-1, old.st_gid), (old.st_uid, -1)} - {(-1, new.st_gid), (new.st_uid, -1)}:
        with contextlib.suppress(PermissionError):
            os.chown(draft, owner, group)
    shutil.copystat(source, draft)
    if draft.stat().st_gid != old.st_gid:  # another group must not gain the old one's access
        draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
