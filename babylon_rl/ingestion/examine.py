"""From a piece of input to the rows that the store keeps. No I/O, so any process can do it."""

from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import zstandard
from pydantic_core import to_json

from babylon_rl.game.replies import read_older
from babylon_rl.ingestion.files import RawRecord
from babylon_rl.ingestion.formats import (
    is_outcome,
    is_trajectory,
    parse_market_row,
    parse_outcome,
    parse_trajectory,
)
from babylon_rl.ingestion.identity import earlier_fingerprint, fingerprint, revision
from babylon_rl.ingestion.markets.recognise import UNUSED_TABLES, table_of_row
from babylon_rl.ingestion.markets.rows import StoreRow
from babylon_rl.ingestion.refusals import RecordError
from babylon_rl.ingestion.schema import MarketOutcome, Trajectory
from babylon_rl.ingestion.validation import CallCheck, admit, check_calls
from babylon_rl.ingestion.values import parse_json, storable
from babylon_rl.settings import IngestSettings


@dataclass(slots=True)
class ExaminedRecord:
    position: str
    payload: bytes | None
    """The original, compressed."""
    scenario_hint: str | None
    summary: dict[str, Any] | None = None
    """A row of the `trajectories` table, if it is a trajectory, admitted or not."""
    revision: str = ""
    earlier_key: str | None = None
    """The key under which an older store may hold this chat row."""
    market_rows: list[StoreRow] | None = None
    """What the store keeps of it, if it is a row of one of the game's other tables instead."""
    table: str | None = None
    """That table's name."""
    refusal: RecordError | None = None


class Examiner:
    def __init__(self, settings: IngestSettings, *, validate: bool = True) -> None:
        self.settings = settings
        self.validate = validate
        self._compress = zstandard.ZstdCompressor(level=1).compress

    def __call__(self, piece: RawRecord) -> ExaminedRecord:
        table = _table_of(piece)
        if table in UNUSED_TABLES:
            return ExaminedRecord(piece.position, None, None, market_rows=[], table=table)
        payload = None if piece.payload is None else self._compress(piece.payload)
        finding = ExaminedRecord(
            piece.position, payload, piece.scenario, table=table, refusal=piece.error
        )
        if piece.error:
            return finding
        try:
            if table == "market_outcomes":
                outcome = _summarise_outcome(parse_outcome(piece.value)) | {"payload": payload}
                finding.market_rows = [StoreRow(table, outcome)]
                return finding
            if table:
                finding.market_rows = parse_market_row(piece.value, table)
                return finding
            trajectory = parse_trajectory(piece.value, piece.scenario)
            calls = check_calls(trajectory, self.settings.min_call_chars)
            finding.summary = summarise(trajectory, calls)
            finding.revision = revision(trajectory)
            finding.earlier_key = earlier_fingerprint(trajectory)
            if self.validate:
                admit(trajectory, calls, self.settings)
        except RecordError as refusal:
            finding.refusal = RecordError(refusal.code, refusal.reason)  # Without the traceback.
        return finding


def _table_of(piece: RawRecord) -> str | None:
    """Return the table that a piece is a row of, or None if it is to be read as a trajectory."""
    if is_trajectory(piece.value):
        return None
    if is_outcome(piece.value):
        return "market_outcomes"
    return piece.table if piece.table in UNUSED_TABLES else table_of_row(piece.value) or piece.table


def summarise(trajectory: Trajectory, calls: CallCheck) -> dict[str, Any]:
    actions = trajectory.actions
    intents = (read_older(action.action_type or "", action.parameters) for action in actions)
    market = next((intent.order.market for intent in intents if intent and intent.order), None)
    # The recorder's default scenario is the window's id, which says no more than the window does.
    scenario = None if trajectory.scenario_id == trajectory.window_id else trajectory.scenario_id
    return {
        "key": fingerprint(trajectory, calls),
        "trajectory_id": trajectory.trajectory_id,
        "agent_id": trajectory.agent_id,
        "archetype": trajectory.archetype,
        "scenario_id": scenario,
        "market": market and storable(market[:200]),
        "start_time": trajectory.start_time,
        "hour": trajectory.hour,
        "pnl": trajectory.pnl,
        "judge_score": trajectory.ai_judge_reward,
        "llm_calls": calls.count,
        "actions": len(actions),
        "is_evaluation": bool(trajectory.is_evaluation),
        "simulated": trajectory.metadata.get("scripted") is True,
        "trainable": not (trajectory.is_evaluation or trajectory.is_benchmark_run)
        and trajectory.is_training_data is not False,
    }


def _summarise_outcome(outcome: MarketOutcome) -> dict[str, Any]:
    facts = outcome.model_dump_json(include=set(MarketOutcome.model_fields))
    return {
        "digest": sha256(facts.encode()).hexdigest()[:32],
        "hour": outcome.hour,
        "market": (outcome.prediction_market_id or outcome.stock_ticker or "").upper(),
        "is_prediction": bool(outcome.prediction_market_id),
        "price": outcome.final_price,
    }


def original(payload: bytes) -> bytes:
    return zstandard.decompress(payload)


def as_filed(payload: bytes, scenario_hint: str | None) -> bytes:
    """The original. If only its collection named its scenario, it comes in a group of its own."""
    record = original(payload)
    with suppress(RecordError):
        if scenario_hint and parse_trajectory(parse_json(record), None).scenario_id is None:
            return b'{"scenarioId": %b, "trajectories": [%b]}' % (to_json(scenario_hint), record)
    return record


def restore(payload: bytes, scenario_hint: str | None) -> Trajectory:
    return parse_trajectory(parse_json(original(payload)), scenario_hint)
