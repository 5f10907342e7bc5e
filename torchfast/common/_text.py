"""Formats tables and lists as plain text."""

import importlib
import io
import random
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

# ASCII only, because the code page of a pipe on Windows has no box-drawing characters.
_RULE_UNDER_HEADER = 2 * "    \n" + " -- \n" + 5 * "    \n"


def import_rich() -> None:
    """Imports rich and restores Python's RNG, from which the import draws numbers."""
    if "rich.style" not in sys.modules:
        state = random.getstate()
        importlib.import_module("rich.style")
        random.setstate(state)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> str:
    """Formats rows as plain text. Numbers are right-aligned, and no cell is parsed as markup."""
    import_rich()
    from rich.box import Box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(
        box=Box(_RULE_UNDER_HEADER, ascii=True),
        show_edge=False,
        pad_edge=False,
        show_header=any(header),
    )
    for column, name in enumerate(header):
        numeric = any(_is_number(row[column]) for row in rows)
        grid.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_cell(value)) for value in row))
    output = io.StringIO()
    Console(file=output, width=160, color_system=None, force_jupyter=False).print(grid)
    lines = [title] * bool(title) + output.getvalue().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    if _is_number(value):
        return f"{value:,}"
    return "" if value is None else str(value)


def some(names: Collection[str], limit: int = 8) -> str:
    """Joins the first `limit` names with commas for an error message, and adds "and N more"."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(islice(names, limit)) + more


def brief(error: BaseException) -> str:
    """Formats an exception in one line, as its class name and the start of its message."""
    first, *rest = str(error).strip().splitlines() or [""]
    reason = f" {rest[0].strip()}" if rest and first.endswith(":") else ""
    return f"{type(error).__name__}: {first}{reason}"
