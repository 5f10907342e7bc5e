"""The limits of a graph file, which are checked before any of it is parsed.

Python's parser takes hundreds of bytes of memory for each byte of a line, and microseconds for an
empty one, so a limit on the file's size alone bounds neither memory nor time.
"""

import codecs
import string
from pathlib import Path

MAX_BYTES = 64 << 20
MAX_LINES = 1_000_000
MAX_LINE_BYTES = 256 << 10
MAX_LINE_MARKS = 40_000  # Each punctuation mark may cost a node of the syntax tree.
MAX_LINE_BRACES = 1_000  # Python 3.11 parses an f-string in quadratic time.
_MARKS = string.punctuation.replace("_", "").encode()


def checked_lines(data: bytes, what: str) -> list[bytes]:
    """Splits a graph file's content into lines, or raises ValueError if it is too large to parse.

    The file's size, its number of lines, and each line's length and punctuation are limited. `what`
    names the file in the error message.
    """
    if len(data) > MAX_BYTES:
        raise ValueError(f"{what} is larger than {MAX_BYTES >> 20} MiB, the limit for a graph")
    breaks = data.count(b"\n")
    if b"\r" in data:
        breaks += data.count(b"\r") - data.count(b"\r\n")
    if breaks + (not data.endswith((b"\n", b"\r"))) > MAX_LINES:
        raise ValueError(f"{what} has more than {MAX_LINES:,} lines, the limit for a graph")
    lines = data.splitlines()
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_BRACES and (excess := _excess(line)):
            raise ValueError(f"{what}, line {number}: {excess}, the limit for a line of a graph")
    return lines


def _excess(line: bytes) -> str | None:
    if len(line) > MAX_LINE_BYTES:
        return f"it is longer than {MAX_LINE_BYTES >> 10} KiB"
    if len(line) - len(line.translate(None, _MARKS)) > MAX_LINE_MARKS:
        return f"it has more than {MAX_LINE_MARKS:,} punctuation marks"
    if line.count(b"{") > MAX_LINE_BRACES:
        return f"it has more than {MAX_LINE_BRACES:,} opening braces"
    return None


def read_lines(path: Path) -> list[bytes]:
    """Reads a graph file's lines, or raises ValueError if it exceeds the limits on its size.

    Reading stops just past `MAX_BYTES`, so this also works for a pipe.
    """
    with path.open("rb") as file:
        lines = checked_lines(file.read(MAX_BYTES + 1), str(path))
    if lines:
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
    return lines
