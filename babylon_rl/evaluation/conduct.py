"""What the game would make of a player's replies, counted by kind."""

from babylon_rl.evaluation.runner import StepResult
from babylon_rl.game.decision import Decision
from babylon_rl.game.ticks import has_acted
from babylon_rl.store.eval_results import Conduct

CUT_OFF = "cut_off"
MALFORMED = "malformed"


def fault_in(decision: Decision) -> str | None:
    """Return why the game would not carry a reply out, or None if it would."""
    if decision.intent is None:
        return CUT_OFF if decision.reply.truncated else MALFORMED
    return decision.refusal.value if decision.refusal else None


def count_step(conduct: Conduct, step: StepResult) -> None:
    """Add one step to a player's counts."""
    decision, intent = step.decision, step.decision.intent
    conduct.trades += bool(decision.trade)
    conduct.unsettled += bool(step.unsettled)
    if step.risked:
        share = step.risked / step.bankroll
        percent = round(100 * share)
        conduct.stakes[percent] = conduct.stakes.get(percent, 0) + 1
        conduct.risked += share
        conduct.risked_unsettled += share if step.unsettled else 0
    if step.is_further_order:
        return
    conduct.decisions += 1
    fault = fault_in(step.handed_back or decision)
    conduct.cut_off += fault == CUT_OFF
    conduct.malformed += fault == MALFORMED
    if intent is None:
        return
    conduct.refused += bool(decision.refusal)
    if has_acted(decision.prompt):
        conduct.could_end_tick += 1
        conduct.ends_tick += intent.action.ends_tick
    conduct.actions[intent.action.name] = conduct.actions.get(intent.action.name, 0) + 1
