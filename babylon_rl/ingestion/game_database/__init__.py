"""The adapter that reads the game's PostgreSQL, in read-only transactions. See `source.py`."""
