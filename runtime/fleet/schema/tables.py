"""Version 1 of the fleet's schema: its tables, and the functions that act for a person.

These record `session_user`, the role that the server authenticated, and take no name from the
client. Version 2 replaces all of them but `submit`.
"""

from .privileges import DEFINER

SCRIPT = f"""
    CREATE SCHEMA fumehood;
    CREATE TABLE fumehood.version AS SELECT 0 AS number;
    CREATE TABLE fumehood.workers (
        id text PRIMARY KEY,
        host text NOT NULL,
        queue text NOT NULL,
        slots int NOT NULL,
        lease interval NOT NULL,
        started timestamptz NOT NULL DEFAULT now(),
        seen timestamptz NOT NULL DEFAULT now()
    );
    CREATE TABLE fumehood.jobs (
        id text PRIMARY KEY CHECK (id ~ '^[0-9a-f]{{10,32}}$'),
        requester text NOT NULL,
        created timestamptz NOT NULL DEFAULT now(),
        name text NOT NULL CHECK (length(name) <= 200),
        queue text NOT NULL CHECK (queue ~ '^[a-z0-9][a-z0-9_-]{{0,39}}$'),
        source text NOT NULL CHECK (length(source) <= 2000),
        commit text NOT NULL CHECK (commit ~ '^[0-9a-f]{{40}}$'),
        policy bytea CHECK (length(policy) <= 1 << 20),
        worker text,
        due timestamptz,                        -- when a worker must look at it again
        cancelled_by text,
        patch bytea
    );
    CREATE INDEX ON fumehood.jobs (created);
    CREATE INDEX ON fumehood.jobs (due) WHERE due IS NOT NULL;
    CREATE TABLE fumehood.landings (
        job text REFERENCES fumehood.jobs ON DELETE CASCADE,
        number int,
        call text NOT NULL,
        parcel bytea,                           -- none, if that call was undone
        PRIMARY KEY (job, number)
    );
    CREATE TABLE fumehood.questions (
        job text REFERENCES fumehood.jobs ON DELETE CASCADE,
        id text CHECK (id ~ '^[0-9a-f]{{10,32}}$'),
        body text NOT NULL,                     -- JSON
        lines text NOT NULL,                    -- JSON: the diff
        parcel bytea,                           -- the changes that it holds
        follows int NOT NULL,                   -- how many landings came before them
        other boolean NOT NULL,
        created timestamptz NOT NULL DEFAULT now(),
        expires timestamptz NOT NULL,
        allow boolean,
        why text NOT NULL DEFAULT '' CHECK (length(why) <= 2000),
        on_behalf_of text NOT NULL DEFAULT '' CHECK (length(on_behalf_of) <= 200),
        answered_by text,
        answered timestamptz,
        used boolean NOT NULL DEFAULT false,    -- a yes is good once
        PRIMARY KEY (job, id)
    );
    CREATE INDEX ON fumehood.questions (id text_pattern_ops);
    CREATE INDEX ON fumehood.questions (expires) WHERE allow IS NULL;

    CREATE FUNCTION fumehood.submit(
        _id text, _name text, _queue text, _source text, _commit text, _policy bytea,
        _order jsonb, _priority int
    ) RETURNS void {DEFINER} AS $$ BEGIN
        IF length(_order::text) > 4 << 20 THEN
            RAISE 'a job''s workflow and inputs may hold 4 MiB';
        END IF;
        INSERT INTO fumehood.jobs (id, requester, name, queue, source, commit, policy)
        VALUES (_id, session_user, _name, _queue, _source, _commit, _policy);
        PERFORM dbos.enqueue_workflow(
            'run', 'jobs.' || _queue, ARRAY[(_order || jsonb_build_object('id', _id))::json],
            workflow_id => _id, app_version => '1',
            priority => 1000 - least(greatest(_priority, -999), 999),
            application_name => 'fumehood');
    END $$;

    CREATE FUNCTION fumehood.cancel(_id text) RETURNS void {DEFINER} AS $$ BEGIN
        UPDATE fumehood.jobs SET cancelled_by = session_user, due = now()
        WHERE id = _id
        AND (requester = session_user OR pg_has_role(session_user, current_user, 'USAGE'));
        IF NOT FOUND THEN
            RAISE 'only its requester, or the workers'' role, may cancel job %', _id;
        END IF;
    END $$;

    CREATE FUNCTION fumehood.answer(_job text, _id text, _allow boolean, _why text, _for text)
    RETURNS void {DEFINER} AS $$
    DECLARE
        asked_by text;
        for_another boolean;
    BEGIN
        UPDATE fumehood.jobs SET due = now() WHERE id = _job RETURNING requester INTO asked_by;
        UPDATE fumehood.questions
        SET allow = _allow, why = _why, on_behalf_of = _for, answered_by = session_user,
            answered = now()
        WHERE job = _job AND id = _id AND allow IS NULL AND expires > now() AND _allow IS NOT NULL
        RETURNING other INTO for_another;
        IF NOT FOUND THEN
            RAISE 'question % is no longer open', _id;
        ELSIF _allow AND for_another AND asked_by = session_user THEN
            RAISE 'question % needs a yes from someone other than the requester, %', _id, asked_by
            USING HINT = 'another person answers, logged in to the database as themselves';
        END IF;
    END $$;

    CREATE FUNCTION fumehood.admit(_role text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        IF NOT has_table_privilege('fumehood.jobs', 'INSERT') THEN
            RAISE 'only the workers'' role may admit another';
        ELSIF NOT EXISTS (SELECT FROM pg_catalog.pg_roles WHERE rolname = _role) THEN
            RAISE 'the database has no role %', _role USING HINT = 'make it with `createuser -P`';
        END IF;
        EXECUTE format('GRANT USAGE ON SCHEMA fumehood, dbos TO %I', _role);
        EXECUTE format('GRANT SELECT ON ALL TABLES IN SCHEMA fumehood, dbos TO %I', _role);
        EXECUTE format('GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA fumehood TO %I', _role);
        EXECUTE format(
            'ALTER DEFAULT PRIVILEGES IN SCHEMA dbos GRANT SELECT ON TABLES TO %I', _role);
    END $$;
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA fumehood FROM PUBLIC;
"""
