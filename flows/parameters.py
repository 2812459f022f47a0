"""Parameters that the flows share. Prefect stores them, so its server is told to refuse secrets."""

from typing import Annotated, Any

from pydantic import Field

from babylon_rl.settings import Settings

_NO_PASSWORD: dict[str, Any] = {"not": {"type": "string", "pattern": r"\w:/+[^/]*@|password="}}
_PUBLIC_SETTINGS: dict[str, Any] = {
    "propertyNames": {"enum": [*Settings().dotted()]},
    "patternProperties": {"": _NO_PASSWORD},
}

Source = Annotated[str, Field(json_schema_extra=_NO_PASSWORD)]
Overrides = Annotated[dict[str, Any], Field(json_schema_extra=_PUBLIC_SETTINGS)]
