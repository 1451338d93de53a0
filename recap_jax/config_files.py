"""Loads a config from its file, and changes it by dotted key."""

import json
import os
import runpy
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from recap_jax.errors import UserError, suggestion

SHIPPED = Path(__file__).with_name("configs")


def shipped_names() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.py"))


def load(name: str | os.PathLike[str]) -> ConfigDict:
    """Calls `get_config()` in a Python file or in the shipped config of that name. `name:method` applies a method."""
    from recap_jax import methods

    file, method = _locate(name)
    if not isinstance(config := _call(file, "get_config"), ConfigDict):
        raise UserError(f"{file} must define a get_config() that returns the config")
    return methods.apply(config, method) if method else config


def points(name: str | os.PathLike[str]) -> list[Any]:
    """What the config's `sweep()` yields."""
    if (found := _call(file := _locate(name)[0], "sweep", list)) is None:
        raise UserError(f"{file} must define a sweep() that yields dicts of overrides")
    return found


def copy(config: ConfigDict) -> ConfigDict:
    """It shares the functions and the rows in memory, and keeps what is computed from other settings so."""
    sections = [config[section].values() for section in ("domains", "evals")]
    shared = [
        value for section in sections for entry in section if isinstance(entry, ConfigDict) for value in entry.values()
    ]
    return deepcopy(config, {id(value): value for value in shared if not isinstance(value, ConfigDict)})


def override(config: ConfigDict, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        require_key(config, key)
        try:
            config.update_from_flattened_dict({key: tuple(value) if isinstance(value, list) else value})
        except (TypeError, KeyError) as error:
            raise UserError(f"{key} cannot be {value!r}") from error


def require_key(config: ConfigDict, key: str, prefix: str = "") -> None:
    section = config
    for name in str(key).split("."):
        known = section.keys() if isinstance(section, ConfigDict) else []
        if name not in known:
            raise UserError(f"unknown config key in {prefix}{key}; {suggestion(name, known)}")
        section = section[name]


def as_json(value: Any) -> str:
    """With a function's name in its place."""
    return json.dumps(value, default=lambda other: getattr(other, "__name__", type(other).__name__))


def _locate(name: str | os.PathLike[str]) -> tuple[Path, str]:
    name, method = os.fspath(name), ""
    if ":" in name and not Path(name).is_file():
        name, _, method = name.rpartition(":")
    file = SHIPPED / f"{name}.py" if name in shipped_names() else Path(name)
    if not file.is_file():
        raise UserError(f"{name} is neither a file nor a shipped config ({', '.join(shipped_names())})")
    return file, method


def _call(file: Path, function: str, then: Callable[[Any], Any] = lambda result: result) -> Any:
    try:
        found = runpy.run_path(str(file)).get(function)
        return found and then(found())
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{file}:{lines[-1]}" if lines else file
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error
