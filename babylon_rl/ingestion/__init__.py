"""From the game's files and tables to validated, deduplicated trajectories."""
