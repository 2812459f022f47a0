"""The judge's answers, kept by a digest of the request so that none is paid for twice."""

from pydantic import BaseModel, Field
from sqlalchemy import delete, insert, select

from babylon_rl.store.database import Connection
from babylon_rl.store.tables import judgments


class JudgeScore(BaseModel):
    """The judge's score for one of the trajectories that it was shown."""

    id: str
    """The label that the trajectory was shown under."""
    score: float = Field(ge=0, le=1, strict=True)
    explanation: str = ""


class Judgment(BaseModel):
    """The judge's answer to one request."""

    scores: list[JudgeScore]


async def get_judgment(db: Connection, digest: str) -> Judgment | None:
    """Return the answer to the request with this digest, or None if it was never answered."""
    stored = await db.scalar(select(judgments.c.marks).where(judgments.c.digest == digest))
    return Judgment.model_validate(stored) if stored else None


async def save_judgment(db: Connection, digest: str, judgment: Judgment) -> None:
    """Keep an answer, in place of any that another run stored meanwhile."""
    await db.execute(delete(judgments).where(judgments.c.digest == digest))
    await db.execute(insert(judgments).values(digest=digest, marks=judgment.model_dump()))
