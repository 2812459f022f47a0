"""Rollouts against a bridge: our own, which forks, or either of the game's, which cannot."""

import logging
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.market.prompts import render_prompt
from babylon_rl.online.arena import Ask, Attempt
from babylon_rl.online.protocol import Scenario
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings, bearer

logger = logging.getLogger(__name__)
T = TypeVar("T")

_PAUSES = (0.2, 1.0)
"""Before each retry of a request that changes nothing."""


class BridgeArena:
    def __init__(self, url: str, settings: Settings) -> None:
        self.url, self.online = url, settings.online
        archetype = settings.training.archetype
        self.archetype = "trader" if archetype == DEFAULT_ARCHETYPE else archetype
        self._http = httpx.Client(base_url=url, headers=bearer(settings.bridge_token), timeout=120)

    def play(self, seed: str, ask: Ask) -> list[list[Attempt]]:
        """Each step starts a new game, so that nobody goes bankrupt and a resumed run is alike."""
        forks = self._call("GET", "/health", lambda it: it.get("canFork") is True, _PAUSES)
        init = {
            "numNPCs": 1 if forks else self.online.group_size,
            "seed": zlib.crc32(seed.encode()) % 2**31,
            "archetypes": [self.archetype],
        }
        npcs = self._call("POST", "/init", lambda it: list(map(str, it["npcIds"])), _PAUSES, init)
        one_round = self._forked if forks else self._side_by_side
        return [one_round(npcs, ask) for _ in range(self.online.states)]

    def _forked(self, npcs: list[str], ask: Ask) -> list[Attempt]:
        state = self._scenario(npcs[0])
        replies = ask([self._prompt(state)] * self.online.group_size)
        fork = {"npcId": npcs[0], "actions": [state.action_for(one.trade) for one in replies]}
        gains = self._call(
            "POST", "/fork", lambda it: [float(one["pnl"]) for one in it["results"]], _PAUSES, fork
        )
        self._call("POST", "/tick", dict)
        return [Attempt(one, gain / state.equity) for one, gain in zip(replies, gains, strict=True)]

    def _side_by_side(self, npcs: list[str], ask: Ask) -> list[Attempt]:
        """The NPCs of one tick are a group. The `pnl` that these servers report is 0 or random."""
        states = [state for state in map(self._scenario, npcs) if state.equity > 0]
        replies = ask([self._prompt(state) for state in states])
        acted = [pair for pair in zip(states, replies, strict=True) if self._execute(*pair)]
        for _ in range(self.online.settle_ticks):
            self._call("POST", "/tick", dict)
        return [Attempt(reply, _gain(one, self._scenario(one.npc_id))) for one, reply in acted]

    def _execute(self, state: Scenario, reply: Reply) -> bool:
        """Sent once, since a repeat repeats the trade. If its fate is unknown, it is left out."""
        if trade := reply.trade:
            body = {"npcId": state.npc_id, "action": state.action_for(trade)}
            try:
                self._call("POST", "/execute", dict, body=body, refusal_is_fine=True)
            except UnavailableError as error:
                logger.warning("Leaving one reply out. %s", error)
                return False
        return True

    def _scenario(self, npc: str) -> Scenario:
        path = f"/scenario/{quote(npc, safe='')}"
        return self._call("GET", path, Scenario.model_validate, _PAUSES)

    def _prompt(self, state: Scenario) -> Prompt:
        view = state.view()
        form = self.online.prompts if view.tick.news.market in view.tick.quotes else "full"
        return Prompt(*render_prompt(view, form, self.archetype))

    def _call(
        self,
        method: str,
        path: str,
        read: Callable[[Any], T],
        pauses: tuple[float, ...] = (),
        body: Any = None,
        *,
        refusal_is_fine: bool = False,
    ) -> T:
        try:
            reply = self._http.request(method, path, json=body)
            if reply.is_server_error:
                reply.raise_for_status()
        except httpx.HTTPError as error:
            if pauses:
                time.sleep(pauses[0])
                return self._call(method, path, read, pauses[1:], body)
            raise UnavailableError(
                f"The bridge at {self.url} did not answer {path} ({type(error).__name__}). "
                "Start it, or correct --bridge-url."
            ) from error
        try:
            if reply.is_success or (refusal_is_fine and reply.status_code == 400):
                return read(reply.json())
            problem = f"status {reply.status_code}, {reply.text[:200]}"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = " ".join(str(error).split())[:200]
        raise SettingsError(
            f"Cannot use what the bridge at {self.url} said to {path}: {problem}. "
            "Check --bridge-url and SIMULATION_BRIDGE_TOKEN."
        )


def _gain(before: Scenario, after: Scenario) -> float:
    """The change in equity, less what positions that were left alone did by themselves."""
    now = {one.id: one for one in after.positions}
    untouched = sum(
        now[one.id].unrealized_pnl - one.unrealized_pnl
        for one in before.positions
        if one.id in now and now[one.id].size == one.size
    )
    return (after.equity - before.equity - untouched) / before.equity
