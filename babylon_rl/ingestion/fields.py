"""The base class and the field types of the schema."""

import json
import re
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

from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.values import (
    fold,
    is_missing,
    parse_json,
    refuse_if_rounded,
    storable,
    to_number,
    to_time,
)

MAX_NAME_CHARS = 500
_WHOLE_NUMBER = re.compile(r"(\d+)(?:\.0+|,00?)")
_OTHER_NUMBER = re.compile(r"\d+([., ]\d+)+([Ee]\+\d+)?")


class Record(BaseModel):
    """Reads its fields' names in any letter case or style, and keeps those it does not know."""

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
    if len(name := str(value).strip()) > MAX_NAME_CHARS:
        raise ValueError(f"it is longer than {MAX_NAME_CHARS} characters")
    return storable(name)


def _to_id(value: Any) -> str:
    if not (name := _to_name(value)):
        raise ValueError("it is empty")
    refuse_if_rounded(name)
    return name


def to_market_id(value: Any) -> str | None:
    """Read an id that must match a prompt's. Data frames and spreadsheets write 7 as 7.0."""
    if not (name := _to_name(value)):
        return None
    if whole := _WHOLE_NUMBER.fullmatch(name):
        name = whole[1]
        if int(name) < 2**53:  # Above that, a float has lost digits.
            return name
    elif not _OTHER_NUMBER.fullmatch(name):
        return name
    raise RecordError(
        Code.AMBIGUOUS, f"{value} is an id that was written as a number. Export the column as text"
    )


def _to_text(value: Any) -> str:
    if isinstance(value, str):  # With half an emoji, which Rust would not take.
        return value
    return "" if is_missing(value) else json.dumps(value, ensure_ascii=False)


def to_flag(value: Any) -> bool | None:
    if value is True or value is False:
        return value
    if is_missing(value):
        return None
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "1", "1.0", "on", "wahr", "vrai"):
        return True
    if word in ("false", "f", "no", "n", "0", "0.0", "off", "falsch", "faux"):
        return False
    raise ValueError("it must be true or false")


def _to_count(value: Any) -> int | None:
    return None if (number := to_number(value)) is None else int(number)


def unpacked(value: Any) -> Any:
    """The game's `*Json` columns hold JSON as text, and some writers encode it twice."""
    for _ in range(2):
        if not isinstance(value, str):
            break
        value = None if is_missing(value) else parse_json(value.encode(errors="replace"))
    return value


def folded(value: Any) -> dict[str, Any]:
    """Return an object's fields under names that no style of spelling changes."""
    return {fold(key): field for key, field in value.items()} if isinstance(value, dict) else {}


def _to_list(value: Any) -> Any:
    return [] if (value := unpacked(value)) is None else value


def _to_mapping(value: Any) -> dict[str, Any]:
    try:
        return value if isinstance(value := unpacked(value), dict) else {}
    except ValueError:
        return {}


def _objects_only(value: Any) -> list[Any]:
    try:
        items = value if isinstance(value := unpacked(value), list) else [value]
    except ValueError:
        return []
    return [item for item in items if isinstance(item, _OBJECT)]


def _lax(usual: CoreSchema, read: Callable[[Any], Any]) -> GetPydanticSchema:
    """A field whose bad value must not cost the trajectory. The usual value never leaves Rust."""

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
LaxNumber = Annotated[
    float | None, _lax(schemas.float_schema(strict=True, gt=-1e30, lt=1e30), to_number)
]
LaxCount = Annotated[int | None, _lax(schemas.int_schema(strict=True), _to_count)]
LaxTime = Annotated[
    datetime | None, _lax(schemas.datetime_schema(strict=True, tz_constraint=0), to_time)
]
AS_LIST = BeforeValidator(_to_list)
OBJECTS_ONLY = BeforeValidator(_objects_only)
OBJECT_OR_NONE = BeforeValidator(lambda value: value if isinstance(value, _OBJECT) else None)
