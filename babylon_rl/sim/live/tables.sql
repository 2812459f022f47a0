-- The game's tables, with its names and types. Columns that the simulator has nothing for are left out.
CREATE TABLE IF NOT EXISTS trajectories (
    id text PRIMARY KEY, "trajectoryId" text NOT NULL UNIQUE, "agentId" text NOT NULL, archetype varchar(50),
    "startTime" timestamp NOT NULL, "endTime" timestamp NOT NULL, "durationMs" int NOT NULL,
    "windowId" varchar(50), "windowHours" int NOT NULL DEFAULT 1,
    "episodeId" varchar(100), "scenarioId" varchar(100), "batchId" varchar(100),
    "stepsJson" text NOT NULL, "rewardComponentsJson" text NOT NULL, "metricsJson" text NOT NULL,
    "metadataJson" text NOT NULL, "totalReward" float8 NOT NULL, "episodeLength" int NOT NULL,
    "finalStatus" text NOT NULL, "finalBalance" float8, "finalPnL" float8, "tradesExecuted" int, "postsCreated" int,
    "aiJudgeReward" float8, "aiJudgeReasoning" text, "judgedAt" timestamp,
    "isTrainingData" bool NOT NULL DEFAULT true, "isEvaluation" bool NOT NULL DEFAULT false,
    "usedInTraining" bool NOT NULL DEFAULT false, "trainedInBatch" text,
    "createdAt" timestamp NOT NULL DEFAULT now(), "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "Market" (
    id text PRIMARY KEY, question text NOT NULL,
    "yesShares" numeric(18,6) NOT NULL, "noShares" numeric(18,6) NOT NULL, liquidity numeric(18,6) NOT NULL,
    resolved bool NOT NULL, resolution bool, "endDate" timestamp NOT NULL,
    "createdAt" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "Question" (
    id text PRIMARY KEY, "questionNumber" int NOT NULL UNIQUE, text text NOT NULL, "scenarioId" int NOT NULL,
    outcome bool NOT NULL, rank int NOT NULL, "resolutionDate" timestamp NOT NULL, status text NOT NULL,
    "resolvedOutcome" bool, "createdAt" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "Position" (
    id text PRIMARY KEY, "userId" text NOT NULL, "marketId" text NOT NULL, side bool NOT NULL,
    shares numeric(18,6) NOT NULL, "avgPrice" numeric(18,6) NOT NULL, status text NOT NULL, pnl numeric(18,2),
    "resolvedAt" timestamp, "createdAt" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE INDEX IF NOT EXISTS "Position_marketId_idx" ON "Position" ("marketId");
CREATE TABLE IF NOT EXISTS "PredictionPriceHistory" (
    id text PRIMARY KEY, "marketId" text NOT NULL, "yesPrice" float8 NOT NULL, "noPrice" float8 NOT NULL,
    "yesShares" numeric(24,8) NOT NULL, "noShares" numeric(24,8) NOT NULL, liquidity numeric(24,8) NOT NULL,
    "eventType" text NOT NULL, source text NOT NULL, "createdAt" timestamp NOT NULL
);
CREATE INDEX IF NOT EXISTS "PredictionPriceHistory_marketId_createdAt_idx"
    ON "PredictionPriceHistory" ("marketId", "createdAt");
CREATE TABLE IF NOT EXISTS "Organization" (
    id text PRIMARY KEY, name text NOT NULL, ticker text, type text NOT NULL,
    "currentPrice" float8, "createdAt" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "PerpMarketSnapshot" (
    ticker text PRIMARY KEY, "organizationId" text NOT NULL, name text, "currentPrice" float8 NOT NULL,
    "createdAt" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "OrganizationState" (
    id text PRIMARY KEY, "basePrice" float8 NOT NULL, "updatedAt" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "PerpPosition" (
    id text PRIMARY KEY, "userId" text NOT NULL, ticker text NOT NULL, side text NOT NULL,
    size float8 NOT NULL, "entryPrice" float8 NOT NULL, "realizedPnL" float8,
    "openedAt" timestamp NOT NULL, "closedAt" timestamp, "lastUpdated" timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS "StockPrice" (
    id text PRIMARY KEY, "organizationId" text NOT NULL, price float8 NOT NULL,
    timestamp timestamp NOT NULL
);
CREATE TABLE IF NOT EXISTS market_outcomes (
    id text PRIMARY KEY, "windowId" varchar(50) NOT NULL, "stockTicker" varchar(20),
    "startPrice" numeric(10,2), "endPrice" numeric(10,2), "changePercent" numeric(5,2), sentiment varchar(20),
    "newsEvents" json, "predictionMarketId" text, question text, outcome varchar(20),
    "finalProbability" numeric(5,4), volume numeric(15,2), "createdAt" timestamp NOT NULL DEFAULT now()
)
