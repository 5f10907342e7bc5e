"""Hidden folders in which a conversion works, and which outlive it only if it is killed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = ".partial-"


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """The draft of `target`, with whatever a killed process left in it. It is removed on exit."""
    draft = target.with_name(_PREFIX + target.name)
    draft.mkdir(parents=True, exist_ok=True)
    if not _is_draft(draft):
        raise FileExistsError(f"{draft} holds files that no conversion wrote; move it away")
    try:
        with _owning(draft):
            yield draft
    except Timeout:
        raise BlockingIOError(f"another process is writing {target}") from None


def remove_abandoned(folder: Path) -> None:
    """Removes each draft in `folder` that no running process owns."""
    for draft in filter(_is_draft, folder.glob(f"{_PREFIX}*")):
        with suppress(OSError), _owning(draft):  # a Timeout is an OSError too
            pass


def _is_draft(path: Path) -> bool:
    """Whether it is a folder without files, or with a lock and nothing but a conversion's files."""
    if not path.is_dir() or path.is_symlink():
        return False
    names = {each.name for each in path.iterdir() if not each.match(".index.json.*.partial")}
    has_files = any(each.is_file() for each in path.rglob("*"))
    return not has_files or {"lock"} <= names <= {"lock", "shards", "writing", "index.json"}


@contextmanager
def _owning(draft: Path) -> Iterator[None]:
    """Locks a draft, and removes it on exit. The system frees the lock of a killed process."""
    lock = FileLock(draft / "lock", timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # Windows keeps the lock's file until it is released
            draft.rmdir()
