"""Alembic's entry point. `open_store` calls it, inside a transaction that holds the write lock."""

from alembic import context

from babylon_rl.store.database import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    version_table_schema=context.config.attributes["schema"],
)
context.run_migrations()
