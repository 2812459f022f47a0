"""Words for why a decision was refused, left unsettled or left out, and when that is a warning."""

from collections.abc import Mapping

WARNING_SHARE = 0.05

_CAUSES = {
    "unreadable": "unreadable to the game (it drops its output format from long prompts, and "
    "rules.actions adds newer actions)",
    "missing_parameter": "without a parameter that the action needs",
    "switched_off": "with an action that was switched off for that agent or tick",
    "no_target": "with no post, comment or chat to act on",
    "unknown_market": "on a market that the prompt does not show",
    "unknown_side": "with a side that the game does not know",
    "not_held": "selling or closing what is not held",
    "bad_stake": "with a stake below rules.min_stake or rules.min_perp_size, or no money to stake",
    "above_balance": "with a stake above the balance",
    "moves_price_too_far": "moving the price too far",
    "market_ended": "on a market that had ended",
    "market_resolved": "on a market that had resolved",
    "above_limit": "above the limit on a perpetual's size",
    "books_differ": "on a market whose books fit no rule (see Books in `status`)",
    "no_reserves": "on a pool whose reserves are empty (dump yesShares and noShares with Market)",
    "stale_quote": "at a quote that the game's prices do not show then (a stale prompt, or a dump "
    "whose times are not UTC)",
    "refused_by_game": "refused or replaced by the game",
    "no_quote": "with no price that can be read from the prompt (see rules.venues)",
    "no_outcome": "on a market with no result yet",
    "no_price": "on a perpetual with no price an hour on, or at its result_at",
    "no_holding": "leaving a position whose size the prompt does not give",
    "trained_on": "on a market that a model was trained on",
    "unreadable_prompt": "with a prompt whose markets cannot be read",
    "markets_dropped": "with a prompt from which the game itself dropped the markets or positions",
    "over_context": "with a prompt too long for a model's context (raise vLLM's --max-model-len)",
    "sections_shortened": "shortened in sections other than markets, positions and balance",
    "middle_cut": "with no known sections, and cut in the middle",
    "board_too_long": "dropped, since markets, positions and balance would have been cut",
    "too_long": "dropped, since the prompt and the reply are too long together",
}


def describe(counts: Mapping[str, int], words: Mapping[str, str] = _CAUSES) -> str:
    """List counts by cause in words, the largest first."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return "; ".join(f"{count:,} {words.get(cause, cause)}" for cause, count in ordered if count)


def loss_warning(counts: Mapping[str, int], total: int, what: str) -> str | None:
    """Return a warning if these are more than a few percent of the total."""
    lost = sum(counts.values())
    if lost <= WARNING_SHARE * total or not total:
        return None
    return f"{lost / total:.0%} of {what}: {describe(counts)}."


def fit_warning(causes: Mapping[str, int], total: int) -> str | None:
    """Return a warning if more than a few percent of the samples were shortened or dropped."""
    warning = loss_warning(causes, total, "the samples did not fit whole")
    return warning and f"{warning} Raise training.max_sample_tokens, or use a larger profile."
