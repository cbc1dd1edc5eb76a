"""Fills a dataclass of settings: flags beat variables, which beat the TOML file."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from gpumond.model.errors import UserError
from gpumond.model.settings import parsed, switch

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20


def settings_of(kind: Any, prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each setting's name and declaration. A nested dataclass is a section."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.default_factory):
            yield from settings_of(field.default_factory, f"{prefix}{field.name}.")
        else:
            yield _name(field, prefix), field.metadata


def variable(name: str) -> str:
    return "GPUMOND_" + name.upper().replace(".", "_").replace("-", "_")


def add_flags(
    parser: argparse.ArgumentParser, kind: Any, prefix: str = "", **special: Mapping[str, Any]
) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for name, declared in settings_of(kind, prefix):
        if name == "state-dir":  # every command has it already
            continue
        default = declared["default"] and f" (default: {declared['default']})"
        options = {"metavar": "VALUE", "help": (declared["help"] + default).replace("%", "%%")}
        if declared["parse"] is switch:
            options |= {"nargs": "?", "const": "true", "metavar": "BOOL"}
        parser.add_argument(f"--{name}", dest=name, **{**options, **special.get(name, {})})


def load(kind: type[T], args: argparse.Namespace) -> T:
    flags: dict[str, Any] = vars(args) | {"state-dir": getattr(args, "state_dir", None)}
    names = [name for name, _ in settings_of(kind)]
    given: dict[str, tuple[str, str]] = {}  # the value, and the flag, variable or key that gave it
    if path := flags.get("config") or os.environ.get(variable("config")):
        for name, text in _read_file(Path(path)).items():
            if name not in names:
                from difflib import get_close_matches

                hint = "".join(f"; did you mean {n}?" for n in get_close_matches(name, names, 1))
                raise UserError(f"{path}: unknown key {name}{hint}")
            given[name] = text, f"{path}: {name}"
    for name in names:
        if flags.get(name) is not None:
            given[name] = flags[name], f"--{name}"
        elif text := os.environ.get(variable(name), ""):
            given[name] = text, variable(name)
    settings: T = _build(kind, "", given)
    return settings


def _name(field: "dataclasses.Field[Any]", prefix: str) -> str:
    return prefix + (field.metadata["name"] or field.name.replace("_", "-"))


def _build(kind: Any, prefix: str, given: Mapping[str, tuple[str, str]]) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.default_factory):
            values[field.name] = _build(field.default_factory, f"{prefix}{field.name}.", given)
        elif _name(field, prefix) in given:
            values[field.name] = parsed(field.metadata["parse"], *given[_name(field, prefix)])
    return kind(**values)


def _read_file(path: Path) -> dict[str, str]:
    import webencodings

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{path}: a configuration may be 1 MiB at most")
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        texts = dict(_flatten(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")), ""))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    if (version := texts.pop("version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise UserError(f"{path}: this gpumond reads version {FORMAT_VERSION}, not {version}")
    return texts


def _flatten(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = prefix + key.replace("_", "-")
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, ",".join(map(str, value)) if isinstance(value, list) else str(value)
