"""The game's tables, as its old and new versions create them."""

import json
from contextlib import asynccontextmanager
from datetime import datetime

import asyncpg

_TABLES = """
CREATE TABLE trajectories (
    id text PRIMARY KEY, "trajectoryId" text NOT NULL UNIQUE, "agentId" text NOT NULL,
    "startTime" timestamp NOT NULL, "endTime" timestamp NOT NULL, "durationMs" int NOT NULL,
    "windowId" varchar(50), "windowHours" int NOT NULL DEFAULT 1, "episodeId" varchar(100),
    "scenarioId" varchar(100), "batchId" varchar(100), "stepsJson" text NOT NULL,
    "rewardComponentsJson" text NOT NULL, "metricsJson" text NOT NULL, "metadataJson" text NOT NULL,
    "totalReward" float8 NOT NULL, "episodeLength" int NOT NULL, "finalStatus" text NOT NULL,
    "finalBalance" float8, "finalPnL" float8, "tradesExecuted" int, "postsCreated" int,
    "aiJudgeReward" float8, "aiJudgeReasoning" text, "judgedAt" timestamp,
    "isTrainingData" bool NOT NULL DEFAULT true, "isEvaluation" bool NOT NULL DEFAULT false,
    "usedInTraining" bool NOT NULL DEFAULT false, "trainedInBatch" text,
    "createdAt" timestamp NOT NULL DEFAULT now(), "updatedAt" timestamp NOT NULL
);
CREATE TABLE market_outcomes (
    id text PRIMARY KEY, "windowId" varchar(50) NOT NULL, "stockTicker" varchar(20),
    "startPrice" numeric(10,2), "endPrice" numeric(10,2), "changePercent" numeric(5,2),
    sentiment varchar(20), "newsEvents" json, "predictionMarketId" text, question text,
    outcome varchar(20), "finalProbability" numeric(5,4), volume numeric(15,2),
    "createdAt" timestamp NOT NULL DEFAULT now()
);
CREATE TABLE trained_models (
    id text PRIMARY KEY, "modelId" text NOT NULL UNIQUE, version text NOT NULL,
    "baseModel" text NOT NULL, "trainingBatch" text, status text NOT NULL DEFAULT 'training',
    "deployedAt" timestamp, "archivedAt" timestamp, "storagePath" text NOT NULL,
    "benchmarkScore" float8, accuracy float8, "avgReward" float8, "evalMetrics" json,
    "wandbRunId" text, "wandbArtifactId" text, "agentsUsing" int NOT NULL DEFAULT 0,
    "totalInferences" int NOT NULL DEFAULT 0, "createdAt" timestamp NOT NULL DEFAULT now(),
    "updatedAt" timestamp NOT NULL
);
CREATE TABLE training_batches (
    id text PRIMARY KEY, "batchId" text NOT NULL UNIQUE, "scenarioId" text,
    "baseModel" text NOT NULL, "modelVersion" text NOT NULL, "trajectoryIds" text NOT NULL,
    "rankingsJson" text, "rewardsJson" text NOT NULL, "trainingLoss" float8,
    "policyImprovement" float8, status text NOT NULL DEFAULT 'pending', error text,
    "createdAt" timestamp NOT NULL DEFAULT now(), "startedAt" timestamp, "completedAt" timestamp
);
CREATE TABLE llm_call_logs (
    "trajectoryId" text NOT NULL, timestamp timestamp NOT NULL, model text NOT NULL,
    purpose text NOT NULL, "systemPrompt" text DEFAULT '', "userPrompt" text DEFAULT '',
    response text DEFAULT ''
);
"""
_NEWER = """
ALTER TABLE trajectories ADD archetype varchar(50), ADD "worldStateJson" text;
ALTER TABLE trained_models ALTER "evalMetrics" TYPE jsonb, ADD "benchmarkCount" int DEFAULT 0;
CREATE TABLE benchmark_results (
    id text PRIMARY KEY, "modelId" text NOT NULL, "benchmarkId" text NOT NULL,
    "benchmarkPath" text NOT NULL, "runAt" timestamp NOT NULL DEFAULT now(),
    "totalPnl" float8 NOT NULL, "predictionAccuracy" float8 NOT NULL,
    "perpWinRate" float8 NOT NULL, "optimalityScore" float8 NOT NULL,
    "detailedMetrics" json NOT NULL, "baselinePnlDelta" float8, "baselineAccuracyDelta" float8,
    improved bool, duration int NOT NULL, "createdAt" timestamp NOT NULL DEFAULT now()
);
"""


@asynccontextmanager
async def connect(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        await connection.close()


async def execute(url, statement, *arguments):
    async with connect(url) as connection:
        await connection.execute(statement, *arguments)


async def create(url, *, newer=True):
    await execute(url, _TABLES + (_NEWER if newer else ""))


async def insert(url, rows):
    async with connect(url) as connection:
        await insert_on(connection, rows)


def recorded_rows(folder):
    """The rows in a folder of the recorder's files, oldest first."""
    files = sorted(folder.glob("trajectories/*.json"))
    rows = [json.loads(path.read_text())["trajectory"] for path in files]
    return sorted(rows, key=lambda row: row["startTime"])


async def insert_on(connection, rows):
    full = [row | {"id": row["trajectoryId"], "updatedAt": row["endTime"]} for row in rows]
    for row in full:
        for name in row.keys() & {"startTime", "endTime", "updatedAt", "createdAt", "judgedAt"}:
            row[name] = datetime.fromisoformat(row[name]).replace(tzinfo=None)
    values = [tuple(row.values()) for row in full]
    await connection.copy_records_to_table("trajectories", records=values, columns=list(full[0]))
