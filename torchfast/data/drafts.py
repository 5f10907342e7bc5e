"""Drafts: hidden working folders of a conversion, which remain only if the process is killed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = ".partial-"


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Locks and yields the working folder for `target`, and removes that folder on exit.

    The folder still holds whatever a killed conversion left in it.
    """
    draft = target.with_name(_PREFIX + target.name)
    draft.mkdir(parents=True, exist_ok=True)
    if not _is_draft(draft):
        raise FileExistsError(f"{draft} holds files that no conversion wrote; move it away")
    try:
        with _locked_then_removed(draft):
            yield draft
    except Timeout:
        raise BlockingIOError(f"another process is writing {target}") from None


def remove_abandoned(folder: Path) -> None:
    """Deletes the hidden working folders that killed dataset conversions have left in `folder`.

    One that a running process has locked stays.
    """
    for draft in filter(_is_draft, folder.glob(f"{_PREFIX}*")):
        with suppress(OSError), _locked_then_removed(draft):  # a Timeout is an OSError too
            pass


def _is_draft(path: Path) -> bool:
    """Whether `path` looks like the working folder of a dataset conversion.

    It must hold no files at all, or a lock file and only what a conversion writes.
    """
    if not path.is_dir() or path.is_symlink():
        return False
    names = {each.name for each in path.iterdir() if not each.match(".index.json.*.partial")}
    has_files = any(each.is_file() for each in path.rglob("*"))
    return not has_files or {"lock"} <= names <= {"lock", "shards", "writing", "index.json"}


@contextmanager
def _locked_then_removed(draft: Path) -> Iterator[None]:
    """Locks the working folder `draft` for a `with` block, and deletes the folder on exit.

    Raises if another process holds the lock. The system frees the lock of a killed process.
    """
    lock = FileLock(draft / "lock", timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # Windows keeps the lock's file until it is released
            draft.rmdir()
