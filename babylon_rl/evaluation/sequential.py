"""A trial's rounds: the players answer more of the evidence until the gate can rule."""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from babylon_rl.evaluation.betting import bet_on
from babylon_rl.evaluation.clusters import Cluster
from babylon_rl.evaluation.eval_run import EvalRun, Scorecard
from babylon_rl.evaluation.gate import RECORDED, decide
from babylon_rl.evaluation.reward_gains import RewardFunction, RewardGains
from babylon_rl.evaluation.runner import EvalSet, Player, baseline
from babylon_rl.evaluation.statistics import estimate
from babylon_rl.settings import GateSettings
from babylon_rl.store.eval_results import BettingRecord, PlayerStanding, TrialState
from babylon_rl.store.versions import Verdict

_TIMED_REPLIES = 3


class Trial:
    """Plays a candidate against the incumbent, and keeps `state` up to date for the gate.

    `players` has a `candidate`, the `base` model, and an `incumbent` if one of our models is live.
    Until then the incumbent is the base model, or in replay the agents' recorded replies. Those
    stay a rival afterwards, since they are what the agents really ran. `state` may come from an
    earlier run, whose tests then go on with the clusters that they have not seen. With `reward`,
    the candidate is tested on that in place of growth.
    """

    def __init__(
        self,
        evidence: EvalSet,
        players: Mapping[str, Player],
        state: TrialState,
        reward: RewardFunction | None = None,
    ) -> None:
        others = dict(players)
        contestants = {"candidate": others.pop("candidate")}
        self._tests = {"incumbent": state.over_incumbent}
        """The record of the test against each rival."""
        if "incumbent" in others:
            contestants["incumbent"] = others.pop("incumbent")
            if evidence.is_replay:
                contestants["scripted"] = baseline("scripted")
                state.over_recorded = state.over_recorded or BettingRecord()
                self._tests["scripted"] = state.over_recorded
        elif evidence.is_replay:
            contestants["incumbent"] = baseline("scripted")
            state.incumbent_name = RECORDED
        else:
            contestants["incumbent"] = others.pop("base")
            state.incumbent_name = "the base model"
        state.unit = evidence.unit
        state.measure = "reward" if reward else "growth"
        state.reply_seconds = None
        self.state = state
        self.run = EvalRun(evidence, contestants, others, state.risk_aversion)
        self._reward_gains = {
            rival: RewardGains(self.run, reward, rival) for rival in self._tests if reward
        }
        self._logged = "scripted" if "scripted" in contestants else "incumbent"
        self._closed: list[Cluster] = []
        self._counted = set(state.counted)
        self._archetype_gains = defaultdict[str, list[float]](list)

    def play(self, settings: GateSettings, timed: Player | None = None) -> None:
        """Play until the verdict is clear or the evidence runs out.

        `timed` is the candidate without any stored replies, for measuring its latency.
        """
        run, state = self.run, self.state
        played_before = state.candidate.conduct.decisions
        while not run.is_over:
            run.play_round()
            self._update_tests()
            self._update_guards()
            # The tests remember earlier runs, but the guards must first see those replies again.
            may_stop = settings.stop_early and run.played >= played_before
            if not (may_stop or run.is_over):
                continue
            verdict = decide(state, settings).verdict
            if verdict is Verdict.PROMOTED:
                if not run.is_over and any(gain.mean < 0 for gain in state.by_archetype.values()):
                    continue  # An archetype that is in doubt gets all the evidence.
                self._check_base_model()
                self._time_candidate(timed or run.cards["candidate"].player)
                verdict = decide(state, settings).verdict
            if verdict is not Verdict.INCONCLUSIVE:
                break

    def _update_tests(self) -> None:
        run, state = self.run, self.state
        hours = {
            hour for gains in self._reward_gains.values() for hour in gains.take_closed_hours()
        }
        for cluster in run.take_closed_clusters():
            self._closed.append(cluster)
            self._note_archetypes(cluster)
            if new := self._count(cluster):
                state.clusters += 1
                bet_on(state.over_nothing, run.gain_in(new, "candidate"))
                self._bet_against_rivals(new)
        for hour in sorted(hours):
            self._bet_against_rivals(self._count((hour,)))

    def _count(self, cluster: Cluster) -> Cluster:
        """Note a cluster's markets as counted, and return those that had not been before."""
        new = tuple(market for market in cluster if market not in self._counted)
        self._counted.update(new)
        self.state.counted += new
        return new

    def _bet_against_rivals(self, cluster: Cluster) -> None:
        for rival, record in self._tests.items():
            if self._reward_gains:
                bet_on(record, self._reward_gains[rival].gain_in(cluster))
            else:
                bet_on(record, self.run.gain_in(cluster, "candidate", rival))

    def _note_archetypes(self, cluster: Cluster) -> None:
        gains = defaultdict[str, float](float)
        for market in cluster:
            for name, sign in (("candidate", 1), ("incumbent", -1)):
                accounts = self.run.cards[name].settle(market)
                for archetype, growth in accounts.growth_by_archetype(market).items():
                    gains[archetype] += sign * growth
            self.run.cards[self._logged].settle(market)
        for archetype in sorted(gains):
            self._archetype_gains[archetype].append(gains[archetype])

    def _update_guards(self) -> None:
        run, state, evidence = self.run, self.state, self.run.evidence
        state.over_base = None
        state.is_final = run.is_over and not evidence.is_replay
        state.candidate = _standing(run.cards["candidate"])
        state.incumbent = _standing(run.cards["incumbent"])
        if evidence.is_replay:
            state.recorded = _standing(run.cards[self._logged])
            hours = {int(when.timestamp() // 3600) for when in evidence.times[: run.played]}
            state.hours += sum(hour > state.last_hour for hour in hours)
            state.last_hour = max(state.last_hour, *hours)
        gains = dict(self._archetype_gains)
        if self._reward_gains:  # No test is on growth then, so the whole of it is guarded too.
            gains["all"] = [gain for archetype in gains.values() for gain in archetype]
        if len(gains) > 1:
            state.by_archetype = {name: estimate(values) for name, values in gains.items()}

    def _check_base_model(self) -> None:
        """Compare the candidate with the base model, unless that cannot even write a reply."""
        run = self.run
        if "base" not in run.cards:
            return
        sample = run.catch_up("base", rounds=1).conduct
        if 2 * (sample.cut_off + sample.malformed) > sample.decisions:
            return
        shared = {market for name in run.contestants for market in run.cards[name].places}
        its_own = [(market,) for market in run.catch_up("base").places if market not in shared]
        gains = [run.gain_in(one, "candidate", "base").result for one in self._closed + its_own]
        self.state.over_base = estimate(gains)

    def _time_candidate(self, player: Player) -> None:
        """Time a few replies one at a time, as the game asks for them."""
        if self.state.reply_seconds is not None:
            return
        seconds = []
        for case in self.run.evidence.cases[:_TIMED_REPLIES]:
            episode = case()
            started = time.perf_counter()
            player([episode])
            seconds.append(time.perf_counter() - started)
        self.state.reply_seconds = median(seconds)


def _standing(card: Scorecard) -> PlayerStanding:
    accounts = card.accounts
    return PlayerStanding(conduct=card.conduct, growth=accounts.growth, drawdown=accounts.drawdown)
