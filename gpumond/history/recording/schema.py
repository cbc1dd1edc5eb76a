"""The model's types to JSON and back. What comes back is checked, since anyone may have made it."""

import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal, Union

Decoder = Callable[[Any], Any]

_LARGEST = 2.0**64


def encode(value: Any) -> Any:
    """A field that has its default is left out."""
    if hasattr(value, "_fields"):
        defaults = value._field_defaults
        fields = value._asdict().items()
        return {k: encode(v) for k, v in fields if k not in defaults or v != defaults[k]}
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, tuple | frozenset):
        return list(map(encode, value if isinstance(value, tuple) else sorted(value)))
    return value


@cache
def decoder(kind: Any) -> Decoder:
    """It raises ValueError or TypeError for JSON of another shape, and skips unknown fields."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "_fields"):
        fields = field_decoders(kind)
        return lambda json: kind(**{k: fields[k](v) for k, v in _items(json) if k in fields})
    if origin in (Union, types.UnionType):
        present = decoder(inner[0])
        return lambda json: None if json is None else present(json)
    if origin is Literal:
        return lambda json: inner[inner.index(json)]
    if origin is Mapping:
        key, value = inner[0], decoder(inner[1])
        return lambda json: {key(k): value(v) for k, v in _items(json)}
    if origin:
        item = decoder(inner[0])
        return lambda json: origin(map(item, _exactly(list, json)))
    return _number if kind is float else lambda json: _exactly(kind, json)


def field_decoders(kind: Any) -> dict[str, Decoder]:
    return {name: decoder(hint) for name, hint in typing.get_type_hints(kind).items()}


def _items(json: Any) -> Any:
    return _exactly(dict, json).items()


def _exactly(kind: type, json: Any) -> Any:
    if type(json) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return json


def _number(json: Any) -> Any:
    if not -_LARGEST <= json <= _LARGEST:
        raise ValueError("expected a number")
    return json
