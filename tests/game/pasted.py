"""A prompt put together as the game does it: people's text is pasted in, with its line ends."""

import json
from collections import defaultdict

from babylon_rl.game.actions import GAME_ACTIONS, Side
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt
from babylon_rl.game.layout import (
    actions_section,
    output_format_section,
    perps_section,
    positions_section,
    predictions_section,
    section,
    state_section,
)
from tests.long_prompts import RULES

DEMAND = "CRITICAL: You MUST choose exactly one concrete non-FINISH action."
FEEDBACK = "Your reply had no JSON in it."
QUOTED = ("summary", "reason", "own post", "thought", "post", "own comment")
"""The places where the game escapes text, or cuts it short and puts it in quotes."""
PLACES = (*QUOTED, "creator", "notes", "friend", "event", "comment", "chat", "group", "intel")


def board_of(number):
    markets = [Quote(f"{number}0{n}", f"Will deal {n} close?", 0.4, True) for n in range(8)]
    perps = [Quote(ticker, f"{ticker} Ltd", 100 + number, False) for ticker in ("ACME", "BOLT")]
    return Board((*markets, *perps), (Holding("ACME", Side.OPEN_LONG, 50, 99.0),), 1000 + number)


def pasted_prompt(number=1, texts=(), dropped=(), appended=(), acted=0, off=("LIKE",), posts=6):
    """Each number gives another board. `dropped` are the starts of headings to leave out."""
    said, board = defaultdict(lambda: f"Day {number} was quiet.", texts), board_of(number)
    actions = [action for action in GAME_ACTIONS if action.name not in off]

    def quoted(place, limit):
        return f'"{said[place][:limit]}{"..." * (len(said[place]) > limit)}"'

    feed = [
        f"- Post #{n} (id: {number}{n}) @kim (2m ago): {quoted('post', 80)} [💬0 ❤️1 🔁0]\n"
        f"    [Already: commented: {quoted('own comment', 60)}]"
        for n in range(posts)
    ]
    sections = [
        "You are Ada, an autonomous agent on Feed prediction markets.",
        f"- {json.dumps({'summary': said['summary']})}",
        section("Your Creator", [f"Made by {said['creator'][:100]}."]),
        section("Current Execution Context", [f"**Actions Completed This Tick**: {acted}"]),
        state_section(board, ["Open Positions: 1"]),
        section("Actionability Summary", [f"- Recent posts: {posts}", "- Pending chats: 0"]),
        section("Continuity Notes", [said["notes"].replace("# ", "  ")]),
        positions_section(board),
        section("Your Recent Trades", [f"- [5m ago] LONG ACME — {quoted('reason', 100)}"] * 2),
        section("Your Recent Posts", [f"[1] {quoted('own post', 80)} (9m ago) [❤️0 💬0]"] * 2),
        predictions_section(board),
        perps_section(board),
        section("Your Recent Activity", [f"- [1h ago] POST: Posted — {quoted('thought', 100)}"]),
        section("Your Social Network", [f"- {said['friend'][:50]} (userId: 4)"]),
        section("Recent World Events", [f"- [rumor] {said['event']}", "- [deal] Bolt is sold."]),
        section("Recent Posts (can comment on)", feed),
        section("Pending Comment Replies", [f'- Comment by Kim: "{said["comment"]}" [new]']),
        section("Pending Chat Messages", [f"Kim: {said['chat']}", "Lee: Quite."]),
        section("Your Group Chats", [f"- chatId: 5 | {said['group'][:100]} | members: 2"]),
        section("Intel from Your Group Chats", [f"**Desk**: {said['intel']}", "Make use of it."]),
        section("Actions Completed This Tick", ["None."]),
        actions_section(actions),
        section("Decision Rules", RULES),
        output_format_section(actions),
    ]
    kept = [text for text in sections if not text[2:].startswith(tuple(dropped))]
    return Prompt("You trade.", "\n\n".join(["\n".join(kept), *appended]))
