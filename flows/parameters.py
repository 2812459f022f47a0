"""Parameters that the flows share. Prefect stores them, so its server is told to refuse secrets."""

from typing import Annotated, Any

from pydantic import Field

from babylon_rl.settings import SECRETS

_HOLDS_A_PASSWORD = r"^\w+:/+[^/]*@|password="

Source = Annotated[str, Field(json_schema_extra={"not": {"pattern": _HOLDS_A_PASSWORD}})]
Overrides = Annotated[
    dict[str, Any], Field(json_schema_extra={"propertyNames": {"not": {"enum": [*SECRETS]}}})
]
