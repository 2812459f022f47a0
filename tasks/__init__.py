"""One Prefect task for each stage: its retries, time-out, cache policy and artifact."""
