"""The watch: every version that serves agents is tested for harm, for as long as it serves them.

A canary and a live version face the same test, the gate's test by betting, here against the
version. A bettor who has lost through a long good spell could never recover, so before each market
it is given a little new capital. All of that adds up to 1, so the chance that the wealth ever
reaches 1/alpha is still at most alpha, and harm that begins late is still caught.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from babylon_rl.errors import BabylonError
from babylon_rl.evaluation.betting import Exposure, add_capital, bet_on
from babylon_rl.release.deployments import has_stand_in, move_canary, sync_after, take_down
from babylon_rl.release.pairs import Pairs
from babylon_rl.release.webhook import console_link, send_alert
from babylon_rl.settings import CanarySettings, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, current_routes, read_routes
from babylon_rl.store.eval_results import BettingRecord
from babylon_rl.store.leases import lease
from babylon_rl.store.pairs import close_markets
from babylon_rl.store.watches import Action, Watch, fates_since, read_watch, save_watch

_WATCHING = "watching"
_FIRST_CAPITAL = 0.25
"""The bettor's capital at the first market, which is for a version that is harmful at once."""
_CAPITAL_MARKETS = 1000
"""A third of the rest is given out over this many markets, and ever less after them."""
_WIDENING = 3


class Finding(NamedTuple):
    """What to do with a version, and why."""

    action: Action
    reason: str
    percent: int = 0
    """The share of the agents that it should then serve."""


async def look_at_versions(store: Store, settings: Settings) -> list[dict[str, object]]:
    """Widen, roll back or leave each version that serves agents, and return what was decided.

    A failure with one version is raised only once the others have been looked at.
    """
    news, failures = [], []
    async with lease(store, _WATCHING):
        for route in (await current_routes(store)).values():
            for version in filter(None, (route.version, route.canary)):
                try:
                    news += await _Look(store, settings, route, version).take()
                except BabylonError as error:
                    failures.append(error)
    if failures:
        raise failures[0]
    return news


def bet_against(record: BettingRecord, gain: Exposure) -> None:
    """Update a version's test with its gain in one more market, or in one event's markets."""
    if gain.swing:
        add_capital(record, _capital_left(record.count) - _capital_left(record.count + 1))
        bet_on(record, gain)
        record.path.clear()


def shows_harm(record: BettingRecord, settings: CanarySettings) -> bool:
    """Tell whether a test has found that a version's trades are the worse."""
    return record.peak_against >= -math.log(settings.error_rate)


def _capital_left(markets: int) -> float:
    return (1 - _FIRST_CAPITAL) / math.log2(2 + markets / _CAPITAL_MARKETS) if markets else 1


@dataclass(frozen=True)
class _Look:
    """One look at one version. It changes nothing once `route` has been replaced."""

    store: Store
    settings: Settings
    route: Deployment
    version: str

    @property
    def is_canary(self) -> bool:
        return self.version == self.route.canary

    async def take(self) -> list[dict[str, object]]:
        async with self.store.read() as db:
            watch = await read_watch(db, self.version)
        watch = watch or Watch(version=self.version, calls_checked_until=self.route.created_at)
        if watch.stage != self.route.id:
            watch.stage, watch.settled_before_stage = self.route.id, watch.settled
        async for event in Pairs(self.store, self.settings, self.version).settle():
            bet_against(watch.gain, event.gain)
            watch.add_settled(event.settled, event.pnl_gain)
            watch.unsettled = dict(Counter(watch.unsettled) + event.unsettled)
            if not await self._save(watch, event.markets):
                return []
        finding, was_warned = await self._decide(watch), watch.action == "warn"
        watch.action, watch.finding = finding.action, finding.reason
        watch.looked_at = datetime.now(UTC)
        if not await self._save(watch):
            return []
        if finding.action in ("widen", "roll back"):
            return await self._carry_out(finding)
        if finding.action == "warn" and not was_warned:
            await self._alert(finding)
        return [self._news(finding)]

    async def _save(self, watch: Watch, counted: Sequence[str] = ()) -> bool:
        async with self.store.write() as db:
            if (await read_routes(db))[self.route.archetype].id != self.route.id:
                return False
            await close_markets(db, self.version, counted)
            await save_watch(db, watch)
        return True

    async def _decide(self, watch: Watch) -> Finding:
        harm = await self._failing_calls(watch)
        if shows_harm(watch.gain, self.settings.canary):
            harm = f"Its trades do harm (p = {math.exp(-watch.gain.peak_against):.1g})."
        if harm:
            reason = f"{harm} {watch.summary}"
            if self.is_canary or await has_stand_in(self.store, self.settings, self.route):
                return Finding("roll back", reason)
            why = "It stays live, as no other model would answer. Set serve.upstream_url."
            return Finding("warn", f"{reason} {why}", 100)
        if not self.is_canary:
            return Finding("wait", f"No harm has been found. {watch.summary}", 100)
        finding = await self._next_stage(watch)
        return finding._replace(reason=f"{finding.reason} {watch.summary}")

    async def _failing_calls(self, watch: Watch) -> str | None:
        """Check the calls since the last check, once there are `canary.min_calls` of them.

        An error may be an outage, which is not the version's fault. So errors count only against
        a canary, and only beyond those of the live version, which is on the same servers.
        """
        limits, now = self.settings.canary, datetime.now(UTC)
        async with self.store.read() as db:
            fates = await fates_since(db, watch.calls_checked_until)
        own = fates[self.version]
        if own.total() < limits.min_calls:
            return None
        if self.is_canary and self.route.version and (live := fates[self.route.version]):
            failed, usual = (_share(each, "error", "unreadable") for each in (own, live))
            if failed > usual + limits.max_extra_failures:
                return f"{failed:.0%} of its calls failed, against {usual:.0%}."
        if (unreadable := _share(own, "unreadable")) > limits.max_extra_failures:
            return f"{unreadable:.0%} of its replies could not be read."
        watch.calls_checked_until = now
        return None

    async def _next_stage(self, watch: Watch) -> Finding:
        """Decide whether a canary in which no harm has been found has been tried enough."""
        route, needed = self.route, self.settings.canary
        wait = partial(Finding, "wait", percent=route.percent)
        widen = partial(Finding, "widen", percent=min(_WIDENING * route.percent, 100))
        hours = (datetime.now(UTC) - route.created_at) / timedelta(hours=1)
        if not route.percent:
            return wait("No harm has been found. A test for named agents is widened by hand.")
        if hours < needed.stage_hours:
            return wait(f"It has run {hours:.1f} of its {needed.stage_hours:g} hours.")
        async with self.store.read() as db:
            fates = await fates_since(db, route.created_at)
        all_calls = sum(each.total() for each in fates.values())
        own = fates[self.version]
        answered = own.total() - own["error"]
        settled = watch.settled - watch.settled_before_stage
        if not all_calls and hours >= 1:
            return widen("No agent calls the gateway, so a canary shows nothing.", percent=100)
        if not own and all_calls >= needed.min_calls:
            return widen("None of the calls went to it.")
        if answered >= needed.min_calls and settled >= needed.min_settled:
            return widen(f"No harm was found in {answered} calls.")
        if own["error"] > answered:
            return wait(f"{own['error']} of its {own.total()} calls failed. Check vLLM.")
        if hours >= self.settings.rewards.horizon_hours:
            return widen(f"No harm was found in {hours:.0f} hours of little evidence.")
        if answered < needed.min_calls:
            return wait(f"It has answered {answered} of the {needed.min_calls} calls needed.")
        return wait(f"This stage has {settled} of the {needed.min_settled} settled trades needed.")

    async def _carry_out(self, finding: Finding) -> list[dict[str, object]]:
        store, settings, route = self.store, self.settings, self.route
        if self.is_canary:
            done = await move_canary(store, settings, route, finding.percent, finding.reason)
        else:
            done = await take_down(store, settings, route, finding.reason)
        if done is None:
            return []
        await self._alert(finding)
        await sync_after(store, settings, done)
        return [self._news(finding)]

    async def _alert(self, finding: Finding) -> None:
        text = f"{self.version}: {finding.action}. {finding.reason}"
        link = console_link(self.settings.console_url, f"versions/{self.version}")
        await send_alert(self.settings.webhook_url, "canary", text, link, **self._news(finding))

    def _news(self, finding: Finding) -> dict[str, object]:
        return {"version": self.version, "archetype": self.route.archetype, **finding._asdict()}


def _share(fates: Counter[str], *kinds: str) -> float:
    return sum(fates[kind] for kind in kinds) / fates.total()
