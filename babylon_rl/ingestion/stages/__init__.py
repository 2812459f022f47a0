"""The four stages of ingest, in order: `read`, `dedupe`, `validate` and `group`.

Each works through whatever the stage before it left in the store, a transaction at a time. So any
of them can be retried alone, and after a crash the next run carries on.
"""
