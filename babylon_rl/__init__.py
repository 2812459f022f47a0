"""Turns Babylon agents' logs into a better model, and ships it only if it is shown to be better.

The public API is `__all__`, and the flows in `babylon_rl.flows`. Each name is imported when it is
first used, so that a command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from babylon_rl.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "Action",
    "BabylonError",
    "Board",
    "EnvironmentState",
    "Game",
    "Holding",
    "IngestReport",
    "LLMCall",
    "LoggedDecision",
    "MarketOutcome",
    "ModelVersion",
    "NamedScore",
    "Order",
    "ProviderAccess",
    "Quote",
    "RecordError",
    "RunResult",
    "Settings",
    "Side",
    "Step",
    "Trajectory",
    "Venue",
    "Window",
    "WindowStatistics",
    "benchmark",
    "deploy",
    "evaluate",
    "ingest",
    "live_version",
    "load_settings",
    "load_trader",
    "open_store",
    "parse_trajectory",
    "read_decisions",
    "read_scores",
    "read_trajectories",
    "rollback",
    "score",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("babylon_rl.api"), name)
