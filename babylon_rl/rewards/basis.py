"""Where a group's main reward comes from."""

import math
from collections.abc import Sequence
from datetime import timedelta

from babylon_rl.envs.replay import ReplayEnv
from babylon_rl.game.venues import due_time
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.store.scores import Basis

_LEAST_COVERAGE = 0.25


def choose_basis(trajectories: Sequence[Trajectory], envs: Sequence[ReplayEnv]) -> Basis:
    """Choose where the main reward of some comparable trajectories comes from.

    Their markets' results are preferred, then their P&L, then their recorded rewards, and last the
    judge's or the user's own score. `envs` has one environment for each of their decisions.
    """
    if has_hindsight(envs):
        return Basis.HINDSIGHT
    if any(trajectory.pnl is not None for trajectory in trajectories):
        return Basis.EPISODE
    if not all(map(_could_be_success_marks, trajectories)):
        return Basis.RECORDED
    any_settled = any(env.logged.trade and env.logged.profit is not None for env in envs)
    return Basis.HINDSIGHT if any_settled else Basis.OPINION


def recorded_reward(trajectory: Trajectory) -> float | None:
    """Return the log's own reward, unless that only marks which actions went through."""
    return None if _are_success_marks(trajectory) else trajectory.total_reward


def has_hindsight(envs: Sequence[ReplayEnv]) -> bool:
    """Tell whether the outcomes cover a fair share of the markets shown, or of the trades made.

    A stray outcome would otherwise leave nearly every trade without a reward.
    """
    shown = {
        market: env.history.knows(*market) or bool(due_time(market[0]))
        for env in envs
        for market in env.call.markets
    }
    traded = [
        env.history.knows(trade.market, trade.side.is_prediction)
        for env in envs
        if (trade := env.call.trade)
    ]
    return any(
        any(known) and sum(known) >= _LEAST_COVERAGE * len(known)
        for known in (list(shown.values()), traded)
    )


def is_single_tick(trajectory: Trajectory) -> bool:
    """Tell whether a trajectory is one tick: one step, or a few in under two minutes."""
    start, end = trajectory.start_time, trajectory.end_time
    return len(trajectory.steps) == 1 or bool(start and end and end - start < timedelta(minutes=2))


def _are_success_marks(trajectory: Trajectory) -> bool:
    """Tell whether its rewards are only the game's 0.1 for an action that went through, or -0.1."""
    marks = [step.reward for step in trajectory.steps if step.reward]
    adds_up = math.isclose(sum(marks), trajectory.total_reward or 0, abs_tol=1e-6)
    return (
        bool(marks)
        and adds_up
        and all(math.isclose(abs(mark), 0.1, abs_tol=1e-6) for mark in marks)
    )


def _could_be_success_marks(trajectory: Trajectory) -> bool:
    """Tell whether its total could be a sum of the game's marks for success.

    An ART row has only the total, so there it takes a whole group of such totals to tell.
    """
    if trajectory.total_reward is None or _are_success_marks(trajectory):
        return True
    tenths = trajectory.total_reward * 10
    steps = len(trajectory.steps)
    return abs(tenths - round(tenths)) < 1e-6 and round(tenths) in range(-steps, steps + 1, 2)
