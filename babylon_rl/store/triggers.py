"""The triggers that mark an hour as out of date, by deleting its totals whenever its rows change.

So no writer has to remember to. They are installed anew after every migration.
"""

from collections.abc import Iterator

from babylon_rl.store.tables import scores


def _triggers() -> Iterator[tuple[str, str, str]]:
    """Yield each table and event that makes an hour's totals stale, and SQL to delete them."""

    def kinds_of(hour: str) -> str:
        return f"DELETE FROM hour_totals WHERE hour = {hour} OR hour IS NULL AND {hour} IS NULL;"

    def all_of(hour: str) -> str:
        its_sums = f"DELETE FROM windows WHERE start = {hour} OR start IS NULL AND {hour} IS NULL;"
        return kinds_of(hour) + its_sums

    old, new = (f"(SELECT hour FROM trajectories WHERE key = {row}.key)" for row in ("OLD", "NEW"))
    counted = ", ".join(column.name for column in scores.c if column is not scores.c.recheck_at)
    members = "FROM batch_members JOIN trajectories t USING (key) WHERE batch_id = NEW.batch_id"
    trained_on = f"""
        DELETE FROM hour_totals WHERE hour IN (SELECT t.hour {members});
        DELETE FROM hour_totals
        WHERE hour IS NULL AND EXISTS (SELECT 1 {members} AND t.hour IS NULL);
    """
    yield "trajectories", "INSERT", all_of("NEW.hour")
    yield "trajectories", "UPDATE", all_of("OLD.hour") + all_of("NEW.hour")
    yield "trajectories", "DELETE", all_of("OLD.hour")
    yield "scores", "INSERT", all_of(new)
    yield "scores", f"UPDATE OF {counted}", all_of(new)
    yield "scores", "DELETE", all_of(old)
    yield "versions", "INSERT", trained_on
    yield "batch_members", "DELETE", kinds_of(old)


def trigger_definitions(*, is_postgres: bool) -> Iterator[str]:
    """Yield the statements that install the triggers, in place of an earlier release's."""
    for table, event, deletions in _triggers():
        name = f"{table}_{event.split()[0].lower()}"
        trigger = f"CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW"
        if is_postgres:
            yield f"DROP FUNCTION IF EXISTS {name} CASCADE"
            yield f"""CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
                SET search_path FROM CURRENT AS 'BEGIN {deletions} RETURN NULL; END'"""
            yield f"{trigger} EXECUTE FUNCTION {name}()"
        else:
            yield f"DROP TRIGGER IF EXISTS {name}"
            yield f"{trigger} BEGIN {deletions} END"
