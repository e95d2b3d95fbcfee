"""Creates and upgrades the fleet's schema. Only the administrator, who owns it, can."""

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from ..connection import DbConnection
from . import privileges, roles, tables

# What a superuser adds must belong to the schema's owner, as its functions run with those rights.
_AS_OWNER = """
    SELECT set_config('role', pg_get_userbyid(nspowner), true) FROM pg_namespace
    WHERE nspname = 'fumehood';
"""
_MIGRATIONS = (tables.SCRIPT, _AS_OWNER + privileges.SCRIPT + roles.SCRIPT)
_STEP = """
DO $step$ DECLARE now_at int := 0; BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('fumehood'));
    IF EXISTS (SELECT FROM pg_tables WHERE schemaname = 'fumehood' AND tablename = 'version') THEN
        SELECT number INTO now_at FROM fumehood.version;
    END IF;
    IF now_at = {number} THEN
        EXECUTE $script$ {script} UPDATE fumehood.version SET number = number + 1 $script$;
    END IF;
END $step$
"""
_IS_ADMIN = """
    SELECT pg_has_role(
        coalesce((SELECT nspowner FROM pg_namespace WHERE nspname = 'fumehood'), datdba), 'USAGE')
    FROM pg_database WHERE datname = current_database()
"""


def is_admin(connection: DbConnection) -> bool:
    return bool(connection.rows(_IS_ADMIN)[0][0])


def is_empty(connection: DbConnection) -> bool:
    return not connection.rows("SELECT 1 FROM pg_namespace WHERE nspname = 'fumehood'")


def migrate(connection: DbConnection) -> None:
    """DBOS's tables must be there. Several processes may do this at once."""
    for number, script in enumerate(_MIGRATIONS):
        connection.rows(_STEP.format(number=number, script=script))


def check_version(connection: DbConnection) -> None:
    """An older schema is upgraded, if this is the administrator."""
    version = connection.rows("SELECT number FROM fumehood.version")[0][0]
    where = connection.address.shown
    if version > len(_MIGRATIONS):
        message = f"{where} was written by a newer fumehood"
        raise FumehoodError(message, Outcome.FAILED, "upgrade fumehood")
    if version < len(_MIGRATIONS):
        if not is_admin(connection):
            fix = "its owner upgrades it, with `fumehood jobs admit ROLE --worker`"
            raise FumehoodError(f"{where} was made by an older fumehood", Outcome.FAILED, fix)
        migrate(connection)
