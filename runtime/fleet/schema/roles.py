"""Version 2 of the fleet's schema: the functions that each kind of role calls, and its grants.

Guarantees: a role is a person's or a worker's, never both; and a role that could get round the
grants, by its attributes or by those of a role that it can become, is not admitted as a worker.
"""

from .privileges import DEFINER

_CALLS = f"""
    CREATE OR REPLACE FUNCTION fumehood.cancel(_id text) RETURNS void {DEFINER} AS $$ BEGIN
        UPDATE fumehood.jobs SET cancelled_by = session_user, due = now()
        WHERE id = _id AND fumehood.served() IS NULL
            AND (requester = session_user OR fumehood.is_admin());
        IF NOT FOUND THEN
            RAISE 'only its requester, or the administrator, may cancel job %', _id;
        END IF;
    END $$;

    CREATE OR REPLACE FUNCTION fumehood.answer(
        _job text, _id text, _allow boolean, _why text, _for text
    ) RETURNS void {DEFINER} AS $$
    DECLARE
        asked_by text;
        q fumehood.questions;
    BEGIN
        UPDATE fumehood.jobs SET due = now() WHERE id = _job AND fumehood.is_person(queue)
        RETURNING requester INTO asked_by;
        IF NOT FOUND THEN
            RAISE 'the role % may not answer the questions of job %', session_user, _job;
        END IF;
        SELECT * INTO q FROM fumehood.questions
        WHERE job = _job AND id = _id AND allow IS NULL AND expires > now() FOR UPDATE;
        IF NOT FOUND OR _allow IS NULL THEN
            RAISE 'question % is no longer open', _id;
        ELSIF q.checksum IS DISTINCT FROM fumehood.checksum(q) THEN
            RAISE 'question % was altered in the database', _id
            USING HINT = format('fumehood jobs cancel %s, and submit the job again', _job);
        ELSIF _allow AND q.other AND asked_by = session_user THEN
            RAISE 'question % needs a yes from someone other than the requester, %', _id, asked_by
            USING HINT = 'another person answers, logged in to the database as themselves';
        END IF;
        q.allow := _allow;
        q.answered_by := session_user;
        UPDATE fumehood.questions
        SET allow = _allow, why = _why, on_behalf_of = _for, answered_by = session_user,
            answered = now(), checksum = fumehood.checksum(q)
        WHERE job = _job AND id = _id;
    END $$;

    CREATE FUNCTION fumehood.withdraw(_job text, _id text) RETURNS void {DEFINER} AS $$ BEGIN
        UPDATE fumehood.questions SET expires = least(expires, now())
        WHERE job = _job AND id = _id AND allow IS NULL AND fumehood.holds(_job);
    END $$;

    CREATE FUNCTION fumehood.beat(_id text, _host text, _queue text, _slots int, _lease interval)
    RETURNS void {DEFINER} AS $$ BEGIN
        IF (_queue = ANY(fumehood.served()) OR fumehood.is_admin()) IS NOT TRUE THEN
            RAISE 'the role % is no worker of the queue %', session_user, _queue USING HINT =
                format('the administrator runs: fumehood jobs admit %s --worker --queue %s',
                       session_user, _queue);
        END IF;
        UPDATE fumehood.workers SET seen = now() WHERE id = _id AND role = session_user;
        IF FOUND THEN
            RETURN;
        ELSIF _id !~ '^[0-9a-f]{{10,32}}$' OR EXISTS (SELECT FROM fumehood.workers WHERE id = _id)
            OR EXISTS (
                SELECT FROM fumehood.jobs JOIN dbos.workflow_status ON workflow_uuid = id
                WHERE _id IN (worker, executor_id) AND worker_role IS DISTINCT FROM session_user)
        THEN
            RAISE 'the id % is not this worker''s', _id;
        END IF;
        INSERT INTO fumehood.workers (id, host, queue, slots, lease, role)
        VALUES (_id, _host, _queue, _slots, least(_lease, '1 day'), session_user);
    END $$;

    CREATE FUNCTION fumehood.leave(_id text) RETURNS void {DEFINER} AS $$ BEGIN
        DELETE FROM fumehood.workers WHERE id = _id AND role = session_user;
    END $$;
"""

# Row security narrows each of these to the role's own rows.
_PERSON = """
    GRANT SELECT ON fumehood.job_list, fumehood.inbox TO %1$I;
    GRANT EXECUTE ON FUNCTION fumehood.submit, fumehood.cancel, fumehood.answer TO %1$I;
"""
_WORKER = """
    GRANT SELECT ON fumehood.workers, fumehood.landings TO %1$I;
    GRANT EXECUTE ON FUNCTION fumehood.beat, fumehood.leave, fumehood.withdraw TO %1$I;
    GRANT UPDATE (worker, due, patch) ON fumehood.jobs TO %1$I;
    GRANT INSERT (job, number, call, parcel, chain) ON fumehood.landings TO %1$I;
    GRANT INSERT (job, id, body, lines, parcel, follows, other, expires), UPDATE (used)
        ON fumehood.questions TO %1$I;
    GRANT UPDATE (
        status, executor_id, owner_xid, attributes, queue_name, recovery_attempts, updated_at,
        started_at_epoch_ms, completed_at, application_name, application_version, rate_limited,
        deduplication_id, suspend_key, archive_pending, delay_until_epoch_ms,
        workflow_deadline_epoch_ms
    ) ON dbos.workflow_status TO %1$I;
    GRANT INSERT, UPDATE (completed_at_epoch_ms) ON dbos.operation_outputs TO %1$I;
    GRANT INSERT, UPDATE (output, error) ON dbos.workflow_output TO %1$I;
    GRANT INSERT, UPDATE (value, serialization)
        ON dbos.workflow_events, dbos.workflow_events_history TO %1$I;
    GRANT INSERT, UPDATE (application_name) ON dbos.application_versions TO %1$I;
"""
_ADMISSION = f"""
    DROP FUNCTION fumehood.admit;
    CREATE FUNCTION fumehood.clear(_role text) RETURNS regrole {DEFINER} AS $$ BEGIN
        IF to_regrole(quote_ident(_role)) IS NULL THEN
            RAISE 'the database has no role %', _role USING HINT = 'make it with `createuser -P`';
        ELSIF _role = current_user THEN
            RAISE 'the role % owns the fleet, and so has every right', _role
            USING HINT = 'make another role with `createuser -P`';
        END IF;
        EXECUTE format(
            'REVOKE ALL ON ALL TABLES IN SCHEMA fumehood, dbos FROM %1$I;'
            'REVOKE ALL ON ALL FUNCTIONS IN SCHEMA fumehood FROM %1$I;'
            'REVOKE ALL ON SCHEMA fumehood, dbos FROM %1$I;'
            'ALTER DEFAULT PRIVILEGES IN SCHEMA dbos REVOKE ALL ON TABLES FROM %1$I', _role);
        RETURN to_regrole(quote_ident(_role));
    END $$;

    CREATE FUNCTION fumehood.revoke(_role text) RETURNS void {DEFINER} AS $$
    DECLARE own regrole := fumehood.clear(_role);
    BEGIN
        DELETE FROM fumehood.roles WHERE role = own;
        IF NOT FOUND THEN
            RAISE 'the role % is not admitted', _role USING HINT = 'fumehood jobs roles';
        END IF;
        DELETE FROM fumehood.workers WHERE role = _role;
    END $$;

    CREATE FUNCTION fumehood.admit(
        _role text, _worker boolean DEFAULT false, _queues text[] DEFAULT NULL,
        _reads_all boolean DEFAULT false
    ) RETURNS void {DEFINER} AS $$
    DECLARE
        own regrole := fumehood.clear(_role);
        strong text := (
            SELECT min(rolname) FROM pg_roles WHERE pg_has_role(own, oid, 'MEMBER') AND (
                rolsuper OR rolcreaterole OR rolbypassrls OR rolreplication
                OR rolcanlogin AND oid != own OR rolname = current_user OR rolname ~ '^pg_'));
    BEGIN
        IF EXISTS (SELECT FROM fumehood.roles WHERE role = own AND is_worker != _worker) THEN
            RAISE 'the role % is a %''s, and cannot be both', _role,
                CASE WHEN _worker THEN 'person' ELSE 'worker' END
            USING HINT = 'make another role with `createuser -P`';
        ELSIF _worker AND strong IS NOT NULL THEN
            RAISE 'the role % has rights that a worker must not have, as %', _role, strong
            USING HINT = 'make a plain role with `createuser -P`';
        END IF;
        DELETE FROM fumehood.roles WHERE role = own;
        INSERT INTO fumehood.roles VALUES (
            own, _worker, coalesce(_queues, CASE WHEN _worker THEN ARRAY['default'] END),
            _reads_all);
        EXECUTE format(
            'GRANT USAGE ON SCHEMA fumehood, dbos TO %1$I;'
            'GRANT SELECT ON ALL TABLES IN SCHEMA dbos TO %1$I;'
            'GRANT SELECT ON fumehood.version, fumehood.jobs, fumehood.questions,'
            '    fumehood.worker_list TO %1$I;'
            || CASE WHEN _worker THEN $grants${_WORKER}$grants$ ELSE $grants${_PERSON}$grants$ END,
            _role);
    END $$;
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA fumehood FROM PUBLIC;
    GRANT EXECUTE ON FUNCTION
        fumehood.is_admin, fumehood.served, fumehood.is_person, fumehood.holds, fumehood.may_read,
        fumehood.checksum(fumehood.landings), fumehood.checksum(fumehood.questions) TO PUBLIC;

    -- Whoever version 1 had admitted is a person, unless their rights were revoked since.
    DO $$ DECLARE name text; is_member boolean; BEGIN
        FOR name, is_member IN
            SELECT rolname, has_schema_privilege(r.oid, 'fumehood', 'USAGE')
            FROM pg_proc p, aclexplode(proacl) JOIN pg_roles r ON r.oid = grantee
            WHERE p.oid = 'fumehood.submit'::regproc AND grantee != proowner
        LOOP
            PERFORM fumehood.clear(name);
            PERFORM fumehood.admit(name) WHERE is_member;
        END LOOP;
    END $$;
"""
SCRIPT = _CALLS + _ADMISSION
