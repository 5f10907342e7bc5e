"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Adds the command that installs `extra` to a ModuleNotFoundError raised in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the module {error.name}; in a checkout of torchfast, "
            f'run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def import_transformers() -> Any:
    """Imports transformers 5.4 or later. Older ones miscount tied weights or fail on meta."""
    with needing("transformers"):
        import transformers
        from transformers.utils.versions import require_version

    require_version("transformers>=5.4", "Run: pip install --upgrade transformers")
    return transformers
