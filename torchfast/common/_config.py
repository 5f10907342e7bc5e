"""Frozen dataclasses of settings, with type checks and TOML, JSON or YAML files."""

import dataclasses
import difflib
import json
import math
import numbers
import os
import reprlib
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from torchfast.common import _files, _settings_files, _text
from torchfast.common._settings_files import NO_VALUE, OldBoolean, without_repeats

Self = TypeVar("Self", bound="Config")
_FORMAT = 1
_LONGEST_MESSAGE = 600
_KINDS = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}


class Config:
    """The base of frozen dataclasses of settings. Fields are checked against their annotations."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls: type[Self], *args: Any, **settings: Any) -> Self:
        for key in settings:
            choose(f"key of {cls.__name__}", key, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self)).items():
            if name in self.__dataclass_fields__:
                self._set(name, _converted(name, getattr(self, name), kind))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be greater than 0, not {value}")

    @classmethod
    def from_dict(cls: type[Self], settings: Mapping[str, Any]) -> Self:
        """Builds the settings from a mapping. An unknown key or a bad value raises.

        Args:
            settings: The values by field name. A key may be in upper case, or have "-" for "_".

        Returns:
            A new instance, with defaults for the fields that are not given.
        """
        if not isinstance(settings, Mapping):
            raise TypeError(
                f"expected the keys and values of {cls.__name__}, not {reprlib.repr(settings)}"
            )
        keys = (str(key).strip().lower().replace("-", "_") for key in settings)
        found = without_repeats(zip(keys, settings.values(), strict=True))
        _files.require_format(found.pop("format", _FORMAT), _FORMAT, "the description")
        return cls(**found)

    @classmethod
    def from_file(cls: type[Self], path: _files.PathLike) -> Self:
        """Reads the settings from a file. Bad content raises a ValueError that names the file.

        Args:
            path: A .toml, .json or .yaml file with the keys that `from_dict` takes.

        Returns:
            A new instance, with defaults for the fields that are not given.
        """
        try:
            return cls.from_dict(_settings_files.read(Path(path).expanduser()))
        except (ValueError, TypeError, RecursionError) as error:
            message = str(error)[:_LONGEST_MESSAGE] + "..." * (len(str(error)) > _LONGEST_MESSAGE)
            raise ValueError(f"{path}: {message}") from None

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that are not None, in the form that `from_dict` takes."""
        return dataclasses.asdict(
            self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None}
        )

    def to_file(self, path: _files.PathLike) -> None:
        """Writes the settings atomically, in the form that `from_file` reads.

        Args:
            path: The file to write. Its suffix, .toml or .json, selects the format.
        """
        settings, suffix = {"format": _FORMAT} | self.to_dict(), Path(path).suffix.lower()
        if suffix not in (".toml", ".json"):
            raise ValueError(f"{path} must end in .toml or .json")
        text = _toml(settings) if suffix == ".toml" else json.dumps(settings, indent=2)
        with _files.replacing(path) as file:
            file.write(f"{text}\n".encode())

    def __str__(self) -> str:
        return _toml(self.to_dict())


def choose(what: str, given: Any, choices: Collection[str]) -> str:
    """Returns `given` if it is one of `choices`, and otherwise raises with the closest match."""
    if isinstance(given, str) and given in choices:
        return given
    near = difflib.get_close_matches(str(given)[:200].lower(), choices, 1)
    hint = f"did you mean {near[0]!r}?" if near else f"it must be one of {_text.some(choices, 30)}"
    raise ValueError(f"{given!r:.200} is not a valid {what}; {hint}")


def _converted(name: str, value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if value is NO_VALUE:
        if any(isinstance(part, type) and issubclass(part, Config) for part in parts):
            raise ValueError(
                f"nothing follows `{name}:`; write `{name}: {{}}` for its defaults, "
                f"or `{name}: null` for none"
            )
        value = None
    if kind is bool and isinstance(value, OldBoolean):
        return value.as_boolean()
    if origin in (Union, types.UnionType):
        return None if value is None else _converted(name, value, parts[0])
    if origin is Literal:
        return choose(name, value.strip().lower() if isinstance(value, str) else value, parts)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list, not {reprlib.repr(value)}")
        return tuple(_converted(f"each of {name}", item, parts[0]) for item in value)
    if origin is Mapping:
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{name} must be a table of names and values, not {reprlib.repr(value)}"
            )
        return {
            str(key): _converted(f"{name}.{key}", item, parts[1]) for key, item in value.items()
        }
    if issubclass(kind, Config):
        return value if isinstance(value, kind) else kind.from_dict(value)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is int and isinstance(value, float) and value.is_integer():  # such as 2e3
        return int(value)
    wanted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    fits = isinstance(value, wanted) and isinstance(value, bool) == (kind is bool)
    if not fits or (kind is float and not math.isfinite(value)):
        raise TypeError(f"{name} must be {_KINDS[kind]}, not {reprlib.repr(value)}")
    return kind(value)


def _toml(settings: Mapping[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps({key: value for key, value in settings.items() if value != {}}).rstrip()
