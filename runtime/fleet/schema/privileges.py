"""Version 2 of the fleet's schema: what PostgreSQL lets each role read and write.

Guarantees, all kept by the server, and all by `session_user`, the role that it authenticated:

- A person writes to no table, and reads the content of their own jobs and of open questions.
- A worker cannot submit, answer or cancel. It takes only jobs of its queues that no live worker
  has, and only under an id of its own. It reads and writes the content of those alone.
- No worker can change a job's requester, workflow or inputs, a question, a finished step, a stored
  change or a patch, once that is written.

None of this binds the administrator, who owns the tables. Checksums show a row that was edited.
"""

DEFINER = "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp"
ALIVE = "greatest(seen, pg_postmaster_start_time()) + lease > now()"
"""Of a row of `workers`."""

_COLUMNS = """
    CREATE TABLE fumehood.roles (
        role regrole PRIMARY KEY,
        is_worker boolean NOT NULL,
        queues text[],                          -- none: any
        reads_all boolean NOT NULL
    );
    ALTER TABLE fumehood.workers ADD role text NOT NULL DEFAULT current_user;
    ALTER TABLE fumehood.jobs ADD worker_role text, ADD landings int NOT NULL DEFAULT 0;
    ALTER TABLE fumehood.landings ADD chain text, ADD checksum bytea;  -- chain: JSON
    ALTER TABLE fumehood.questions ADD checksum bytea;

    CREATE FUNCTION fumehood.checksum(l fumehood.landings) RETURNS bytea LANGUAGE sql AS $$
        SELECT sha256(convert_to(json_build_array(
            l.job, l.number, l.call, l.chain, encode(sha256(l.parcel), 'hex'))::text, 'UTF8'))
    $$ SET search_path = pg_catalog;
    CREATE FUNCTION fumehood.checksum(q fumehood.questions) RETURNS bytea LANGUAGE sql AS $$
        SELECT sha256(convert_to(json_build_array(
            q.job, q.id, q.body, q.lines, encode(sha256(q.parcel), 'hex'), q.follows, q.other,
            q.allow, q.answered_by)::text, 'UTF8'))
    $$ SET search_path = pg_catalog;

    UPDATE fumehood.jobs SET worker_role = current_user,
        landings = (SELECT count(*) FROM fumehood.landings WHERE job = id)
    WHERE worker IS NOT NULL;
    UPDATE fumehood.landings l SET checksum = fumehood.checksum(l);
    UPDATE fumehood.questions q SET checksum = fumehood.checksum(q);
    ALTER TABLE fumehood.landings ADD CHECK (chain IS NOT NULL OR parcel IS NULL) NOT VALID;
"""

# A person has the rights of their groups too. A worker has only its own.
_RIGHTS = f"""
    CREATE FUNCTION fumehood.is_admin() RETURNS boolean STABLE {DEFINER} AS $$ BEGIN
        RETURN pg_has_role(session_user, current_user, 'USAGE');
    END $$;
    CREATE FUNCTION fumehood.served() RETURNS text[] STABLE {DEFINER} AS $$ BEGIN
        RETURN (SELECT queues FROM fumehood.roles
                WHERE is_worker AND role = to_regrole(quote_ident(session_user)));
    END $$;
    CREATE FUNCTION fumehood.is_person(_queue text, _reading boolean DEFAULT false)
    RETURNS boolean STABLE {DEFINER} AS $$ BEGIN
        RETURN fumehood.served() IS NULL AND (fumehood.is_admin() OR EXISTS (
            SELECT FROM fumehood.roles
            WHERE NOT is_worker AND pg_has_role(session_user, role, 'USAGE')
                AND (queues IS NULL OR _queue = ANY(queues)) AND reads_all >= _reading));
    END $$;
    CREATE FUNCTION fumehood.is_own(_worker text) RETURNS boolean STABLE {DEFINER} AS $$ BEGIN
        RETURN EXISTS (SELECT FROM fumehood.workers WHERE id = _worker AND role = session_user);
    END $$;
    CREATE FUNCTION fumehood.holds(_job text) RETURNS boolean STABLE {DEFINER} AS $$ BEGIN
        RETURN EXISTS (
            SELECT FROM dbos.workflow_status
            WHERE workflow_uuid = _job AND status = 'PENDING' AND fumehood.is_own(executor_id)
                AND (substr(queue_name, 6) = ANY(fumehood.served()) OR fumehood.is_admin()));
    END $$;
    CREATE FUNCTION fumehood.may_read(_job text) RETURNS boolean STABLE {DEFINER} AS $$ BEGIN
        RETURN EXISTS (
            SELECT FROM dbos.workflow_status LEFT JOIN fumehood.jobs ON id = workflow_uuid
            WHERE workflow_uuid = _job AND (requester = session_user
                OR fumehood.is_own(executor_id) OR fumehood.is_person(queue, true)));
    END $$;
"""

_ROW_SECURITY = """
    DO $$ DECLARE name regclass; key text; BEGIN
        FOR name IN SELECT oid FROM pg_class
            WHERE relkind = 'r' AND relnamespace IN ('dbos'::regnamespace, 'fumehood'::regnamespace)
                AND relname NOT IN ('dbos_migrations', 'version', 'workers')
        LOOP
            EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name);
        END LOOP;
        FOR name, key IN VALUES
            ('fumehood.landings', 'job'), ('fumehood.questions', 'job'),
            ('dbos.workflow_input', 'workflow_uuid'), ('dbos.workflow_output', 'workflow_uuid'),
            ('dbos.operation_outputs', 'workflow_uuid'), ('dbos.workflow_events', 'workflow_uuid'),
            ('dbos.workflow_events_history', 'workflow_uuid')
        LOOP
            EXECUTE format(
                'CREATE POLICY reads ON %1$s FOR SELECT USING (fumehood.may_read(%2$I));'
                'CREATE POLICY adds ON %1$s FOR INSERT WITH CHECK (fumehood.holds(%2$I));'
                'CREATE POLICY edits ON %1$s FOR UPDATE USING (fumehood.holds(%2$I))', name, key);
        END LOOP;
    END $$;
    CREATE POLICY once ON fumehood.questions AS RESTRICTIVE FOR UPDATE
        USING (true) WITH CHECK (used);
    CREATE POLICY one ON dbos.application_versions
        USING (version_name = '1' AND application_name = 'fumehood');
    CREATE POLICY reads ON fumehood.jobs FOR SELECT USING (
        patch IS NULL AND queue = ANY((SELECT fumehood.served())::text[]) OR fumehood.may_read(id));
    CREATE POLICY edits ON fumehood.jobs FOR UPDATE
        USING (queue = ANY((SELECT fumehood.served())::text[]));
    CREATE POLICY reads ON dbos.workflow_status FOR SELECT USING (
        substr(queue_name, 6) = ANY((SELECT fumehood.served())::text[])
        OR fumehood.may_read(workflow_uuid));
    CREATE POLICY edits ON dbos.workflow_status FOR UPDATE USING (
        substr(queue_name, 6) = ANY((SELECT fumehood.served())::text[])
        AND status IN ('ENQUEUED', 'PENDING')) WITH CHECK (true);

    CREATE VIEW fumehood.job_list WITH (security_barrier) AS
        SELECT id, name, created, cancelled_by, requester, source, commit, queue, worker,
            worker_role, coalesce(length(patch), 0) > 0 AS has_changes, may_read,
            ARRAY(SELECT q.id FROM fumehood.questions q
                  WHERE job = jobs.id AND allow IS NULL AND expires > now() ORDER BY q.created
            ) AS questions,
            (SELECT CASE
                WHEN status = 'ENQUEUED' THEN 'queued'
                WHEN status = 'CANCELLED' THEN 'cancelled'
                WHEN status = 'PENDING' AND attributes @> '{"idle": true}' THEN 'waiting'
                WHEN status = 'PENDING' THEN 'running'
                WHEN status = 'SUCCESS' AND o.output ~ '^."state": ?"done"' THEN 'done'
                ELSE 'failed' END
             FROM dbos.workflow_status LEFT JOIN dbos.workflow_output o USING (workflow_uuid)
             WHERE workflow_uuid = id) AS state
        FROM fumehood.jobs, fumehood.may_read(id)
        WHERE may_read AND fumehood.served() IS NULL OR fumehood.is_person(queue);
    CREATE VIEW fumehood.inbox WITH (security_barrier) AS
        SELECT q.id, job, requester, source, commit, allow, answered_by, q.created, expires,
            answered, is_open, CASE WHEN is_shown THEN body END AS body,
            CASE WHEN is_shown THEN lines END AS lines, CASE WHEN is_shown THEN why END AS why,
            CASE WHEN is_shown THEN on_behalf_of END AS on_behalf_of
        FROM fumehood.questions q JOIN fumehood.jobs j ON j.id = job
        JOIN dbos.workflow_status ON workflow_uuid = job,
        LATERAL (SELECT allow IS NULL AND expires > now() AND cancelled_by IS NULL
                        AND status IN ('PENDING', 'ENQUEUED')) a (is_open),
        LATERAL (SELECT is_open OR answered_by = session_user OR fumehood.may_read(job)
        ) b (is_shown)
        WHERE fumehood.is_person(queue) OR requester = session_user;
    CREATE VIEW fumehood.worker_list AS
        SELECT *, (SELECT count(*) FROM dbos.workflow_status
                   WHERE executor_id = id AND status = 'PENDING') AS running
        FROM fumehood.workers;
"""

_TRIGGERS = f"""
    -- Of a job that is not its own, a worker can change only the state, and only where that is due.
    CREATE FUNCTION fumehood.on_run() RETURNS trigger {DEFINER} AS $$ BEGIN
        IF fumehood.is_admin() THEN
            RETURN NEW;
        ELSIF NEW.queue_name IS DISTINCT FROM OLD.queue_name THEN
            RAISE insufficient_privilege USING MESSAGE = 'a job stays in its queue';
        ELSIF NEW.status = 'PENDING' AND OLD.status = 'ENQUEUED'
            OR NEW.executor_id IS DISTINCT FROM OLD.executor_id THEN
            IF NEW.status = 'PENDING' AND (
                OLD.status = 'ENQUEUED' AND fumehood.is_own(NEW.executor_id)
                OR fumehood.holds(OLD.workflow_uuid) AND NEW.executor_id = 'parked') THEN
                RETURN NEW;
            END IF;
            RAISE insufficient_privilege
            USING MESSAGE = 'a worker takes only a queued job, as itself';
        ELSIF fumehood.holds(OLD.workflow_uuid) THEN
            RETURN NEW;
        ELSIF NEW.status = 'CANCELLED' AND EXISTS (
                SELECT FROM fumehood.jobs WHERE id = OLD.workflow_uuid AND cancelled_by IS NOT NULL)
            OR NEW.status = 'ENQUEUED' AND OLD.status = 'PENDING' AND NOT EXISTS (
                SELECT FROM fumehood.workers WHERE id = OLD.executor_id AND {ALIVE}) THEN
            OLD.status := NEW.status;
            OLD.owner_xid := NULL;
            IF OLD.executor_id = 'parked' THEN
                OLD.recovery_attempts := 0;
            END IF;
            RETURN OLD;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER fumehood BEFORE UPDATE ON dbos.workflow_status
        FOR EACH ROW EXECUTE FUNCTION fumehood.on_run();

    -- The first patch stands, with its worker: one that repeats the last step has made nothing.
    CREATE FUNCTION fumehood.on_job() RETURNS trigger {DEFINER} AS $$ BEGIN
        IF NOT fumehood.holds(OLD.id) THEN
            IF fumehood.is_admin() THEN
                RETURN NEW;
            END IF;
            RAISE insufficient_privilege USING MESSAGE = 'this worker does not have that job';
        ELSIF OLD.patch IS NOT NULL THEN
            RETURN NULL;
        END IF;
        SELECT executor_id, session_user INTO NEW.worker, NEW.worker_role
        FROM dbos.workflow_status WHERE workflow_uuid = OLD.id;
        IF NEW.patch IS NOT NULL THEN
            DELETE FROM fumehood.landings WHERE job = OLD.id;
            UPDATE fumehood.questions q SET parcel = NULL, checksum = NULL
            WHERE job = OLD.id AND parcel IS NOT NULL;
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER fumehood BEFORE UPDATE OF worker, patch ON fumehood.jobs
        FOR EACH ROW EXECUTE FUNCTION fumehood.on_job();

    CREATE FUNCTION fumehood.on_landing() RETURNS trigger {DEFINER} AS $$ BEGIN
        UPDATE fumehood.jobs SET landings = greatest(landings, NEW.number + 1) WHERE id = NEW.job;
        NEW.checksum := fumehood.checksum(NEW);
        RETURN NEW;
    END $$;
    CREATE TRIGGER fumehood BEFORE INSERT ON fumehood.landings
        FOR EACH ROW EXECUTE FUNCTION fumehood.on_landing();

    CREATE FUNCTION fumehood.on_question() RETURNS trigger {DEFINER} AS $$ BEGIN
        NEW.checksum := fumehood.checksum(NEW);
        RETURN NEW;
    END $$;
    CREATE TRIGGER fumehood BEFORE INSERT ON fumehood.questions
        FOR EACH ROW EXECUTE FUNCTION fumehood.on_question();

    CREATE FUNCTION fumehood.on_submit() RETURNS trigger {DEFINER} AS $$ BEGIN
        IF NOT fumehood.is_person(NEW.queue) THEN
            RAISE 'the role % may not submit to the queue %', session_user, NEW.queue
            USING HINT = 'the administrator runs: fumehood jobs admit ROLE --queue NAME';
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER submit BEFORE INSERT ON fumehood.jobs
        FOR EACH ROW EXECUTE FUNCTION fumehood.on_submit();
"""
SCRIPT = _COLUMNS + _RIGHTS + _ROW_SECURITY + _TRIGGERS
