"""Our own database: its connection, tables and migrations."""
