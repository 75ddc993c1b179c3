"""Reads settings from flags, then `COMEAGAIN_*` variables, then a TOML file."""

import difflib
import os
import tomllib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..engine.errors import ComeAgainError
from ..sources.files import Unreadable, decode
from .settings import KeySettings, ModelSettings, Settings

PREFIX = "COMEAGAIN_"
TABLES = {"models": ModelSettings, "keys": KeySettings}
CONFIG_VARIABLE = PREFIX + "CONFIG"


@dataclass(frozen=True)
class SettingsSource:
    """The flags and file that settings come from, kept so that a reload can read the file again."""

    flags: Mapping[str, Any]
    file: Path | None = None

    def load(self, table: Mapping[str, Any] | None = None) -> Settings:
        """Merges and validates the settings. Pass `table` if `read_file` has already been called."""
        in_file = self._from_file(self.read_file() if table is None else table)
        values: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for name, value, origin in (*in_file, *_from_environment(), *self._from_flags()):
            values[name], origins[name] = value, origin
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            raise ComeAgainError(_explain(error, origins)) from None

    def read_file(self) -> dict[str, Any]:
        return {} if self.file is None else _read_toml(self.file)

    def _from_flags(self) -> Iterable[tuple[str, Any, str]]:
        return ((name, value, flag(name)) for name, value in self.flags.items())

    def _from_file(self, table: Mapping[str, Any]) -> Iterable[tuple[str, Any, str]]:
        for key, value in table.items():
            name = _setting_name(key)
            if name not in Settings.model_fields:
                raise ComeAgainError(f"Unknown setting {key!r} in {self.file}.{_suggestion(name)}")
            if name in TABLES and isinstance(value, dict):
                value = {model: _with_setting_names(own) for model, own in value.items()}
            yield name, value, f"{key} in {self.file}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_list(name: str) -> bool:
    return typing.get_origin(Settings.model_fields[name].annotation) in (list, tuple)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(file.read_bytes()))
    except OSError as error:
        raise ComeAgainError(f"Cannot read the settings file {file}: {error.strerror}.") from None
    except Unreadable as error:
        raise ComeAgainError(f"Cannot read the settings file {file}: {error}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ComeAgainError(f"{file} is not valid TOML: {error}") from None


def _setting_name(key: str) -> str:
    return key.lower().replace("-", "_")


def _with_setting_names(table: Any) -> Any:
    return {_setting_name(key): value for key, value in table.items()} if isinstance(table, dict) else table


def _from_environment() -> Iterable[tuple[str, Any, str]]:
    for variable, value in os.environ.items():
        if not variable.startswith(PREFIX) or variable == CONFIG_VARIABLE or not value:
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name not in Settings.model_fields:
            raise ComeAgainError(f"Unknown setting {variable}.{_suggestion(name, variable=True)}")
        items = [item.strip() for item in value.split(",") if item.strip()]
        yield name, items if is_list(name) else value, variable


def _suggestion(name: str, group: type[BaseModel] = Settings, variable: bool = False) -> str:
    nearest = difflib.get_close_matches(name, group.model_fields, n=1, cutoff=0.5)
    return f" Did you mean {PREFIX + nearest[0].upper() if variable else nearest[0]}?" if nearest else ""


def _explain(error: ValidationError, origins: Mapping[str, str]) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name, *inner = map(str, problem["loc"])
    where = origins.get(name, name) + (f" ({'.'.join(inner)})" if inner else "")
    if problem["type"] == "extra_forbidden":
        if inner[-1] in Settings.model_fields:
            return f"Unknown setting in {where}. {inner[-1]} is set once, outside the tables."
        return f"Unknown setting in {where}.{_suggestion(inner[-1], TABLES[name])}"
    return f"Bad value for {where}: {message}."
