"""Taking logs and market tables in. `ingest.py` runs the four stages that are in `stages/`."""
