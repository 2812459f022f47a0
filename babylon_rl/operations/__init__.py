"""Running unattended: setting Prefect up, checking a set-up, and pruning."""
