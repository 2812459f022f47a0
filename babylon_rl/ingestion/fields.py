"""The base class and the field types of the schema."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    PlainValidator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema
from pydantic_core import core_schema as schemas

from babylon_rl.ingestion import spreadsheets
from babylon_rl.ingestion.values import (
    LARGEST,
    SMALLEST,
    fold,
    is_missing,
    parse_json,
    storable,
    to_number,
    to_time,
)

MAX_NAME_CHARS = 500
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "on"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off"), False),
    **spreadsheets.TRANSLATED_FLAGS,
}


class Record(BaseModel):
    """A model that reads its fields' names in any letter case or style, and keeps unknown ones."""

    model_config = ConfigDict(
        extra="allow",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
        cache_strings="none",
    )

    synonyms: ClassVar[dict[str, str]] = {}
    _spellings: ClassVar[dict[str, str]]
    _aliases: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        cls._aliases = frozenset(field.alias or name for name, field in cls.model_fields.items())
        cls._spellings = {fold(alias): alias for alias in cls._aliases} | cls.synonyms

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        if not isinstance(data, dict) or cls._aliases.issuperset(data):
            return data
        spellings, respelt = cls._spellings, dict[str, Any]()
        for key, value in data.items():
            alias = spellings.get(fold(key)) or str(key)
            if respelt.get(alias) is None:
                respelt[alias] = value
        return respelt


_OBJECT = (dict, Record)


def _to_name(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if is_missing(value):
        return None
    if type(value) not in (str, int):
        raise ValueError("it must be text or a whole number")
    name = str(value).strip()
    if len(name) > MAX_NAME_CHARS:
        raise ValueError(f"it is longer than {MAX_NAME_CHARS} characters")
    return storable(name)


def _to_id(value: Any) -> str:
    name = _to_name(value)
    if not name:
        raise ValueError("it is empty")
    if "+" in name:
        spreadsheets.refuse_if_rounded(name)
    return name


def to_market_id(value: Any) -> str | None:
    """Read an id that must match the one in a prompt."""
    name = _to_name(value)
    if not name:
        return None
    return name if name.isalnum() else spreadsheets.restore_id(name)


def _to_text(value: Any) -> str:
    if isinstance(value, str):  # With half an emoji, which Rust would not take.
        return value
    return "" if is_missing(value) else json.dumps(value, ensure_ascii=False)


def to_flag(value: Any) -> bool | None:
    """Read true or false in any usual spelling, or return None if it is missing."""
    if value is True or value is False:
        return value
    if is_missing(value):
        return None
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ValueError("it must be true or false")
    return _FLAGS[word]


def _to_count(value: Any) -> int | None:
    number = to_number(value)
    return None if number is None else int(number)


def unpacked(value: Any) -> Any:
    """Parse a value that is JSON as text, as in the game's `*Json` columns, even twice over."""
    for _ in range(2):
        if not isinstance(value, str):
            break
        value = None if is_missing(value) else parse_json(value.encode(errors="replace"))
    return value


def folded(value: Any) -> dict[str, Any]:
    """Return an object's fields under names that `fold` has normalised, or {} for a non-object."""
    return {fold(key): field for key, field in value.items()} if isinstance(value, dict) else {}


def _to_list(value: Any) -> Any:
    value = unpacked(value)
    return [] if value is None else value


def _to_mapping(value: Any) -> dict[str, Any]:
    try:
        value = unpacked(value)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _objects_only(value: Any) -> list[Any]:
    try:
        value = unpacked(value)
    except ValueError:
        return []
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, _OBJECT)]


def _lax(usual: CoreSchema, read: Callable[[Any], Any]) -> GetPydanticSchema:
    """Make a field whose bad value is read as missing. The usual value never leaves Rust."""

    def attempt(value: Any) -> Any:
        try:
            return read(value)
        except ValueError:
            return None

    choices = [usual, schemas.no_info_plain_validator_function(attempt)]
    schema = schemas.union_schema(list(choices), mode="left_to_right", serialization=_AS_IT_IS)
    return GetPydanticSchema(
        lambda *_: schema, lambda _, handler: handler(schemas.nullable_schema(usual))
    )


_AS_IT_IS = schemas.simple_ser_schema("any")
_USUAL_NUMBER = schemas.union_schema(
    [
        schemas.float_schema(strict=True, ge=SMALLEST, lt=LARGEST),
        schemas.float_schema(strict=True, ge=0, le=0),
        schemas.float_schema(strict=True, gt=-LARGEST, le=-SMALLEST),
    ],
    mode="left_to_right",
)
_PLAIN_NAME = r"^[a-tA-T][A-Za-z0-9_./:-]{4,99}$"  # Too long for "null", and not "undefined".

Id = Annotated[str, PlainValidator(_to_id)]
Name = Annotated[str | None, PlainValidator(_to_name)]
MarketId = Annotated[str | None, PlainValidator(to_market_id)]
Flag = Annotated[bool | None, PlainValidator(to_flag)]
Number = Annotated[float | None, PlainValidator(to_number)]
Time = Annotated[datetime | None, BeforeValidator(to_time)]
Mapping = Annotated[dict[str, Any], _lax(schemas.dict_schema(strict=True), _to_mapping)]
Text = Annotated[str, _lax(schemas.str_schema(strict=True), _to_text)]
LaxName = Annotated[
    str | None, _lax(schemas.str_schema(strict=True, pattern=_PLAIN_NAME), _to_name)
]
LaxFlag = Annotated[bool | None, _lax(schemas.bool_schema(strict=True), to_flag)]
LaxNumber = Annotated[float | None, _lax(_USUAL_NUMBER, to_number)]
LaxCount = Annotated[int | None, _lax(schemas.int_schema(strict=True), _to_count)]
LaxTime = Annotated[
    datetime | None, _lax(schemas.datetime_schema(strict=True, tz_constraint=0), to_time)
]
AS_LIST = BeforeValidator(_to_list)
OBJECTS_ONLY = BeforeValidator(_objects_only)
OBJECT_OR_NONE = BeforeValidator(lambda value: value if isinstance(value, _OBJECT) else None)
