"""Checks that a checkpoint's folder is shared by all ranks, intact, and written by `fit`."""

import hashlib
import time
import uuid
from pathlib import Path

from torchfast.common import _files, _ranks

CHECKSUMS = "SHA256SUMS"  # in the format of `sha256sum --check`
_INDEX = ".metadata"  # of torch.distributed.checkpoint
_VISIBLE_WITHIN_SECONDS = 10  # a network file system may take a moment to show a new file


def require_shared(folder: Path) -> None:
    """Raises unless all ranks see `folder`, since each reads files that other ranks wrote."""
    probe = folder / _ranks.gather(f".probe-{uuid.uuid4().hex}")[0]
    try:
        with _ranks.together():
            if _ranks.rank() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                probe.touch()
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not (is_seen := any(folder.glob(probe.name))) and time.monotonic() < deadline:
            time.sleep(0.1)
        if not all(seen := _ranks.gather(is_seen)):
            raise ValueError(
                f"rank {seen.index(False)} does not see the files that rank 0 writes to {folder}; "
                "checkpoint_dir must be on a disk that all workers share"
            )
    finally:
        if _ranks.rank() == 0 and probe.exists():
            probe.unlink()


def is_checkpoint(folder: Path) -> bool:
    """True if `fit` wrote the folder. Other libraries use such names, but no "rank/0" key."""
    index = folder / _INDEX
    return index.is_file() and not folder.is_symlink() and b"rank/0" in index.read_bytes()


def remove_checkpoint(folder: Path) -> None:
    """Deletes the files that `fit` wrote. The folder stays if the user has put others there."""
    for path in (*folder.glob("__*_*.distcp"), folder / CHECKSUMS, folder / _INDEX):
        path.unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def write_checksums(folder: Path) -> None:
    lines = _lines(folder)
    with _ranks.together():
        if _ranks.rank() == 0:
            with _files.replacing(folder / CHECKSUMS) as file:
                file.write(b"".join(lines.values()))


def verify_checksums(folder: Path) -> bool:
    """Raises if a file is damaged or missing. False for a folder without checksums."""
    if not (folder / CHECKSUMS).exists():
        return False
    written, lines = (folder / CHECKSUMS).read_bytes(), _lines(folder)
    for name, line in lines.items():
        if line not in written:
            raise ValueError(
                f"{folder / name} does not match {CHECKSUMS}, so one of them is damaged"
            )
        written = written.replace(line, b"")
    if written:
        missing = written.split()[-1].decode(errors="replace")
        raise ValueError(f"{folder / missing} is missing, or {CHECKSUMS} is damaged")
    return True


def _lines(folder: Path) -> dict[str, bytes]:
    """Returns each file's line for SHA256SUMS, by file name. The ranks share the hashing."""
    names = _ranks.gather(sorted(p.name for p in (*folder.glob("*.distcp"), *folder.glob(_INDEX))))
    own = {}
    with _ranks.together():
        for name in names[0][_ranks.rank() :: _ranks.world_size()]:
            digest = hashlib.sha256()
            with (folder / name).open("rb") as file:
                while block := file.read(1 << 22):
                    digest.update(block)
            own[name] = f"{digest.hexdigest()}  {name}\n".encode()
    return dict(sorted(pair for part in _ranks.gather(own) for pair in part.items()))
