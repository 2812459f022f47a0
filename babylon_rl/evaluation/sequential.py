"""A trial's rounds: the players answer more of the evidence until the gate can rule."""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from babylon_rl.evaluation.betting import bet_on
from babylon_rl.evaluation.eval_run import EvalRun, Scorecard
from babylon_rl.evaluation.gate import decide
from babylon_rl.evaluation.reward_gains import RewardFunction, RewardGains
from babylon_rl.evaluation.runner import EvalSet, Player, baseline
from babylon_rl.evaluation.statistics import estimate
from babylon_rl.settings import GateSettings
from babylon_rl.store.eval_results import PlayerStanding, TrialState
from babylon_rl.store.versions import Verdict

_TIMED_REPLIES = 3


class Trial:
    """Plays a candidate against the incumbent, and keeps `state` up to date for the gate.

    `players` has a `candidate`, the `base` model, and an `incumbent` if one of our models is live.
    Until then the incumbent is the base model, or in replay the agents' recorded replies. `state`
    may come from an earlier run, whose tests then go on with the clusters that they have not seen.
    With `reward`, the candidate is tested on that in place of growth.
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
        self._logged = "scripted"
        if "incumbent" in others:
            contestants["incumbent"] = others.pop("incumbent")
        elif evidence.is_replay:
            contestants["incumbent"] = baseline("scripted")
            state.incumbent_name = "the recorded replies"
            self._logged = "incumbent"
        else:
            contestants["incumbent"] = others.pop("base")
            state.incumbent_name = "the base model"
        state.unit = evidence.unit
        state.measure = "reward" if reward else "growth"
        state.reply_seconds = None
        self.state = state
        self.run = EvalRun(evidence, contestants, others)
        self._reward_gains = RewardGains(self.run, reward) if reward else None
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
        run, state, reward_gains = self.run, self.state, self._reward_gains
        if reward_gains:
            reward_gains.catch_up()
        for cluster in run.take_closed_clusters():
            self._note_archetypes(cluster)
            if self._is_new(cluster):
                state.clusters += 1
                bet_on(state.over_nothing, run.cards["candidate"].accounts.growth_in(cluster))
                if reward_gains:
                    bet_on(state.over_incumbent, reward_gains.gain_in(cluster))
                else:
                    bet_on(state.over_incumbent, run.gain_in(cluster, "candidate", "incumbent"))
        if reward_gains:
            for hour in filter(self._is_new, reward_gains.take_closed_hours()):
                bet_on(state.over_incumbent, reward_gains.gain_in(hour))

    def _is_new(self, cluster: str) -> bool:
        """Note a cluster as counted, and tell whether it had not been before."""
        if cluster in self._counted:
            return False
        self._counted.add(cluster)
        self.state.counted.append(cluster)
        return True

    def _note_archetypes(self, cluster: str) -> None:
        ours = self.run.cards["candidate"].accounts.growth_by_archetype(cluster)
        theirs = self.run.cards["incumbent"].accounts.growth_by_archetype(cluster)
        for archetype in sorted({*ours, *theirs}):
            gain = ours.get(archetype, 0) - theirs.get(archetype, 0)
            self._archetype_gains[archetype].append(gain)

    def _update_guards(self) -> None:
        run, state, evidence = self.run, self.state, self.run.evidence
        state.over_base = None
        state.is_final = run.is_over and not evidence.is_replay
        state.candidate = _standing(run.cards["candidate"])
        state.incumbent = _standing(run.cards["incumbent"])
        if evidence.is_replay:
            state.logged = run.catch_up(self._logged).conduct
            state.hours = len({when.timestamp() // 3600 for when in evidence.times[: run.played]})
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
        cards = [run.catch_up("base"), run.cards["candidate"]]
        clusters = sorted({step.cluster for card in cards for step in card.steps if step.cluster})
        gains = [run.gain_in(cluster, "candidate", "base").result for cluster in clusters]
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
