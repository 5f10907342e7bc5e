"""Reads a TOML, JSON or YAML file of settings, with limits on the time and memory it can cost."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchfast.common._extras import needing

_MOST_BYTES, _MOST_YAML_CHARACTERS = 1 << 20, 1 << 17
_MOST_YAML_VALUES, _MOST_TOML_MARKS, _MOST_LEVELS = 5000, 30_000, 32
# The time and memory of tomllib grow with the square of the number of parts in a dotted key.
_LONG_DOTTED_KEY = re.compile(
    r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){%d}""" % _MOST_LEVELS  # noqa: UP031
)
_OLD_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}

NO_VALUE = object()  # what a YAML key has if nothing follows its colon


class OldBoolean(str):
    """A word such as `yes` or `off`: a string in YAML 1.2, but a boolean in YAML 1.1."""

    def as_boolean(self) -> bool:
        return _OLD_BOOLEANS[self.lower()]


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError("it is larger than 1 MiB, the limit for settings")
    text = data.decode(json.detect_encoding(data))  # Windows saves a BOM, or UTF-16
    match path.suffix.lower():
        case ".json":
            return json.loads(text, object_pairs_hook=without_repeats)
        case ".toml":
            return _read_toml(text)
        case ".yaml" | ".yml":
            return _read_yaml(text)
    raise ValueError("its name must end in .toml, .json or .yaml")


def _read_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(f"a dotted name has more than {_MOST_LEVELS} parts, which is the limit")
    if sum(map(text.count, ".,=[")) > _MOST_TOML_MARKS:
        raise ValueError(
            f"it has more than {_MOST_TOML_MARKS:,} of the characters .,=[ which is the limit"
        )
    return tomllib.loads(text)


def _read_yaml(text: str) -> Any:
    with needing("data"):
        from ruamel.yaml import YAML, SafeConstructor, YAMLError

    class Constructor(SafeConstructor):
        """A subclass, so that the constructors added below do not affect other YAML readers."""

    Constructor.add_constructor(
        "tag:yaml.org,2002:null", lambda _, node: None if node.value else NO_VALUE
    )
    Constructor.add_constructor(
        "tag:yaml.org,2002:str",
        lambda self, node: _marked(self.construct_scalar(node), is_quoted=bool(node.style)),
    )
    Constructor.add_constructor("tag:yaml.org,2002:timestamp", Constructor.construct_scalar)
    if len(text) > _MOST_YAML_CHARACTERS:
        raise ValueError("it is larger than 128 KiB, the limit for settings in YAML")
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = Constructor
    try:
        _require_small(YAML(typ="safe", pure=True).parse(text))
        return reader.load(text)
    except YAMLError as error:
        raise ValueError(str(error).partition("To suppress this check")[0].strip()) from None


def _marked(text: str, is_quoted: bool) -> str:
    return OldBoolean(text) if text.lower() in _OLD_BOOLEANS and not is_quoted else text


def _require_small(events: Iterable[Any]) -> None:
    """Raises if a YAML document would be too large with its aliases expanded. Expands none."""
    from ruamel.yaml import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

    total, sizes, open_collections = 0, dict[str, int](), list[tuple[str, int]]()
    for event in events:
        if isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, total))
            sizes[event.anchor] = _MOST_YAML_VALUES  # an alias inside its own anchor never ends
            total += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        elif isinstance(event, ScalarEvent):
            sizes[event.anchor], total = 1, total + 1
        elif isinstance(event, AliasEvent):
            total += sizes.get(event.anchor, 1)
        if total > _MOST_YAML_VALUES or len(open_collections) > _MOST_LEVELS:
            raise ValueError(
                "with its aliases expanded (each *name replaced by its value), the YAML exceeds "
                f"the limit of {_MOST_YAML_VALUES:,} values or that of {_MOST_LEVELS} levels of "
                "nesting"
            )
