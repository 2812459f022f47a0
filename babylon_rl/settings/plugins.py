"""A user's own function or class, named in a setting as `module:function`."""

import inspect
import math
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from typing import Any

from babylon_rl.errors import SettingsError


class Plugin:
    """Calls the function, and blames the setting if it fails or gives the wrong kind of value."""

    def __init__(self, setting: str, path: str) -> None:
        self.name = f"{setting}, {path},"
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            self.target = pkgutil.resolve_name(path)
        except Exception as error:
            raise SettingsError(
                f"Cannot import {self.name} ({error!r}). Write it as module:name, with the "
                "module installed or in the current folder."
            ) from error
        self.version = path
        """Text that changes when the function's module does, so that windows are scored again."""
        with suppress(OSError, TypeError):
            self.version += inspect.getsource(inspect.getmodule(self.target) or self.target)

    def __call__(self, *arguments: Any) -> float | None:
        """Call a function that returns a number. One that is not finite counts as None."""
        try:
            value = self.target(*arguments)
            return float(value) if value is not None and math.isfinite(value) else None
        except Exception as error:
            raise SettingsError(
                f"{self.name} failed ({error!r}). It must return a number, or None if it has "
                f"none.\n{traceback.format_exc().rstrip()}"
            ) from error

    def text(self, *arguments: Any) -> str:
        """Call a function that returns text."""
        try:
            return str(self.target(*arguments))
        except Exception as error:
            raise SettingsError(f"{self.name} failed ({error!r}). It must return text.") from error
