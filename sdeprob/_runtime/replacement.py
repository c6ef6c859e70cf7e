"""Replacing a file safely. A draft is written and then renamed, so a failure leaves the old one whole."""

import contextlib
import os
import shutil
import signal
import stat
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def writable(path: str | os.PathLike[str]) -> Path:
    """Returns the file that a save to this path would write, with links followed, or raises an error if it must not."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    if target.exists():
        if not target.is_file():
            error_type = IsADirectoryError if target.is_dir() else OSError
            raise error_type(f"Cannot save to {path}, which is a folder or a device: give a file's name.")
        # A rename would replace a read-only file, so this is checked here. The mode is read too, because `os.access`
        # lets root write anything.
        if not (os.access(target, os.W_OK) and target.stat().st_mode & _WRITE_BITS):
            raise PermissionError(f"Cannot save to {path}, which is read-only: give another path, or make it writable.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot save to {path}: the folder {target.parent} is read-only.")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft to write, which takes the file's place if the block succeeds, and is deleted otherwise.

    The draft has the permissions of the file that it replaces before anything is written to it.
    """
    target = writable(path)
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    with _termination_deferred():
        try:
            # A replacement is private until it has the old permissions. A new file gets the usual ones, less the umask.
            draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            if target.exists():
                _copy_permissions(target, draft)
            yield draft
            with open(draft, "rb+") as written:
                os.fsync(written.fileno())  # the contents must be on the disk before the rename is
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _termination_deferred() -> Iterator[None]:
    """Holds back a SIGTERM or a SIGHUP until the block ends. Either would end the process at once, and leave a draft.

    Only the main thread may set a handler. A signal that has one already is the user's to deal with.
    """
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    deferred = [number for number in numbers if is_main and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []
    for number in deferred:
        signal.signal(number, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        for number in deferred:
            signal.signal(number, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)


def _copy_permissions(source: Path, draft: Path) -> None:
    """Gives the draft the source's mode, and its group and owner as far as this process may."""
    wanted = source.stat()
    current = draft.stat()
    # The group and the owner are set apart, since a process that may not change the owner may still change the group.
    if current.st_gid != wanted.st_gid:
        with contextlib.suppress(PermissionError):
            os.chown(draft, uid=-1, gid=wanted.st_gid)
    if current.st_uid != wanted.st_uid:
        with contextlib.suppress(PermissionError):
            os.chown(draft, uid=wanted.st_uid, gid=-1)
    shutil.copystat(source, draft)
    if draft.stat().st_gid != wanted.st_gid:  # another group must not gain the old one's access
        draft.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)
