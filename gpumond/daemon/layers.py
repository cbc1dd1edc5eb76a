"""Fills a dataclass of settings: flags beat variables, which beat the TOML file."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from gpumond.model.errors import UserError
from gpumond.model.settings import parsed, switch

T = TypeVar("T")
OnError = Callable[[UserError], None]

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


def _refuse(error: UserError) -> None:
    raise error


def load(kind: type[T], args: argparse.Namespace, on_error: OnError = _refuse) -> T:
    """If `on_error` returns, what was wrong is left out and the rest is used."""
    settings: T = _build(kind, "", given(kind, args, os.environ, on_error), on_error)
    return settings


def given(
    kind: Any, args: argparse.Namespace, environment: Mapping[str, str], on_error: OnError = _refuse
) -> dict[str, tuple[str, str]]:
    """By name, each setting's text, and the flag, variable or key that gave it."""
    flags: dict[str, Any] = vars(args) | {"state-dir": getattr(args, "state_dir", None)}
    names = [name for name, _ in settings_of(kind)]
    texts: dict[str, tuple[str, str]] = {}
    if path := flags.get("config") or environment.get(variable("config")):
        try:
            keys = _read_file(Path(path))
        except UserError as error:
            on_error(error)
            keys = {}
        for name, text in keys.items():
            if name in names:
                texts[name] = text, f"{path}: {name}"
            else:
                from difflib import get_close_matches

                hint = "".join(f"; did you mean {n}?" for n in get_close_matches(name, names, 1))
                on_error(UserError(f"{path}: unknown key {name}{hint}"))
    for name in names:
        if flags.get(name) is not None:
            texts[name] = flags[name], f"--{name}"
        elif text := environment.get(variable(name), ""):
            texts[name] = text, variable(name)
    return texts


def numbers_of(section: Any) -> dict[str, float]:
    """A section of numeric settings, by their names in a TOML file. Durations are in seconds."""
    return {_name(field, ""): getattr(section, field.name) for field in dataclasses.fields(section)}


def from_numbers(kind: type[T], numbers: Mapping[str, float]) -> T:
    """The reverse of `numbers_of`. A setting that is missing or out of range has its default."""
    values = {}
    for field in dataclasses.fields(cast(Any, kind)):
        with suppress(KeyError, ValueError):
            number = numbers[_name(field, "")]
            field.metadata["parse"](f"{number:f}")
            values[field.name] = number
    return kind(**values)


def _name(field: "dataclasses.Field[Any]", prefix: str) -> str:
    return prefix + (field.metadata["name"] or field.name.replace("_", "-"))


def _build(kind: Any, prefix: str, texts: Mapping[str, tuple[str, str]], on_error: OnError) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.default_factory):
            values[field.name] = _build(
                field.default_factory, f"{prefix}{field.name}.", texts, on_error
            )
        elif _name(field, prefix) in texts:
            try:
                values[field.name] = parsed(field.metadata["parse"], *texts[_name(field, prefix)])
            except UserError as error:
                on_error(error)
    return kind(**values)


def read_toml(path: Path) -> dict[str, Any]:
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
        table: dict[str, Any] = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    return table


def _read_file(path: Path) -> dict[str, str]:
    try:
        texts = dict(_flatten(read_toml(path), ""))
    except RecursionError:
        raise UserError(f"{path}: its keys are nested too deeply") from None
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
