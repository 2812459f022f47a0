"""Prompts with the live game's sections, and just long enough for a view."""

from babylon_rl.game.actions import Side
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt
from babylon_rl.game.layout import (
    perps_section,
    positions_section,
    predictions_section,
    section,
    state_section,
)

RULES = [f"- Rule {n}: stay in character, and vary what you do on each tick." for n in range(90)]
REPLY = '{"action":"WAIT"}'


def long_prompt(number, posts=(), rules=RULES, more=()):
    """Each number gives other markets, posts and balance."""
    markets = [Quote(f"{number}0{n}", f"Will deal {n} close?", 0.4, True) for n in range(2)]
    board = Board(
        (*markets, Quote("ACME", "Acme", 100 + number, False)),
        (Holding("ACME", Side.OPEN_LONG, 50, 99.0),),
        1000 + number,
    )
    feed = [f'- Post #{n} (id: {number}{n}): "Deal {n} looks close to me."' for n in range(12)]
    sections = [
        f"You are agent {number % 5}.",
        state_section(board),
        positions_section(board),
        section("Your Recent Posts", posts, "None yet."),
        predictions_section(board),
        perps_section(board),
        section("Recent World Events", ["- Acme's chief has resigned."]),
        section(f"Recent Posts (can {'like' if number % 2 else 'comment'})", [*posts, *feed]),
        *more,
        section("Decision Rules", rules),
        section("Output Format (JSON only)", ["One object, with an action."]),
    ]
    return Prompt("You trade.", "\n\n".join(sections))
