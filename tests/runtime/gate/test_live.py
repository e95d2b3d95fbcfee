"""`exec --live` and `--publish`: edits go in, and finished writes come out."""

import os
import signal
import socket
import sqlite3
import threading
import urllib.request
from contextlib import closing

import pytest

from support import in_thread, until

WATCH = """
import ctypes, os, struct
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
libc.inotify_add_watch(fd, b".", 0x3C8)
names = {8: "written", 0x80: "moved", 0x100: "made", 0x200: "deleted"}
print("ready", flush=True)
while data := os.read(fd, 4096):
    while data:
        _, kind, _, size = struct.unpack_from("iIII", data)
        print(names.get(kind & 0xFFF), data[16 : 16 + size].rstrip(b"\\0").decode(), flush=True)
        data = data[16 + size :]
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Live:
    """A live call on a thread. It runs each line that is put in its /tmp."""

    LOOP = "echo ready; while :; do [ -e /tmp/line ] && { . /tmp/line; rm /tmp/line; echo ran; }; sleep 0.02; done"

    def __init__(self, hood, command=LOOP, **options):
        self.conversation = conversation = hood.conversation(**options)
        self.output, self.notes, self._stop = bytearray(), [], threading.Event()
        more = {"on_stdout": self.output.extend, "on_note": self.notes.append, "stop": self._stop}
        self._result = in_thread(lambda: conversation.call(command, live=True, **more))
        hood._stack.callback(self.end)
        until(lambda: b"ready" in self.output)
        gate = conversation.gate
        self._tmp = gate.confinement.folders(gate.policies.current(), gate.chain()).tmp

    def run(self, line):
        start = len(self.output)
        (self._tmp / "draft").write_text(line)
        (self._tmp / "draft").rename(self._tmp / "line")
        until(lambda: self.output[start:].endswith(b"ran\n"))
        return self.output[start:-4].decode()

    def flush(self):
        """Any call of the conversation finds what has been finished."""
        assert self.conversation.call("true").status == 0

    def end(self):
        self._stop.set()
        return self._result()


def test_a_published_server_is_reached_and_ctrl_c_applies_its_last_writes(backend, port):
    backend.write({"page": "old"})
    line = f"trap 'echo bye > last' EXIT; echo up > status; python3 -m http.server {port}"
    process = backend.start("exec", "--publish", port, "--", "bash", "-c", line)
    assert f"http://127.0.0.1:{port}" in process.stderr.readline()

    def page():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/page") as reply:
            return reply.read()

    until((backend.ws / "status").exists)
    assert page() == b"old"
    backend.write({"page": "new"})
    until(lambda: page() == b"new")
    second = backend.cli("exec", "--publish", port, "--", "touch", "second")
    assert (second.returncode, "already in use" in second.stderr) == (78, True)

    process.send_signal(signal.SIGINT)
    assert "), in 2 checkpoints" in process.communicate()[1]
    assert sorted(os.listdir(backend.ws)) == ["last", "page", "status"]
    backend.cli("undo")
    assert sorted(os.listdir(backend.ws)) == ["page", "status"]


def test_a_launchers_server_is_ended_with_it_and_can_tidy_up(backend):
    backend.write({"serve": "trap 'echo bye > last; exit' TERM; echo ready; sleep 99 & wait"})
    launched = "until ! kill -0 $1 2>&-; do sleep 0.02; done; exec sh serve"
    result = Live(backend, f"setsid -f sh -c '{launched}' - $$").end()
    assert (result.outcome, result.status, backend.read("last")) == ("applied", 0, "bye\n")


def test_a_watcher_gets_an_event_for_each_edit_and_none_for_a_hidden_file(backend):
    hood = backend
    hood.write({"watch.py": WATCH, "edited": "a", "saved": "a", "gone": "a", "old/a": "a"})
    live = Live(hood, "python3 watch.py")
    hood.write({".env": "SECRET", "edited": "b", "new": "b", "folder/a": "b"})
    (hood.base / "draft").write_text("b")
    (hood.base / "draft").rename(hood.ws / "saved")
    for path in ("gone", "old/a"):
        (hood.ws / path).unlink()
    (hood.ws / "old").rmdir()
    wanted = {"ready", "written edited", "written saved", "made new", "written new"}
    wanted |= {"made folder", "deleted gone", "deleted old"}
    until(lambda: set(live.output.decode().splitlines()) >= wanted)
    result = live.end()
    assert set(live.output.decode().splitlines()) == wanted
    assert (result.outcome, result.changes, hood.records().log()) == ("applied", (), [])


def test_a_plain_exec_names_the_option_that_it_needs(backend):
    backend.write({"watch.py": WATCH})
    server = backend.start("exec", "--", "python3", "-m", "http.server", "8123")
    watcher = backend.start("exec", "--", "python3", "watch.py")
    assert "--publish 8123" in server.stderr.readline()
    assert "--live" in watcher.stderr.readline()
    for process in (server, watcher):
        assert process.poll() is None
        process.terminate()
        process.wait()


@pytest.mark.places("bwrap-overlay", "docker-overlay", "docker-copy")
def test_it_leaves_what_the_bare_command_would(anywhere):
    hood = anywhere
    hood.write({"a": "a", "dir/b": "b", "swap/c": "c", "file": "f", "tool": "t"})
    line = (
        "mv dir moved; rm -r swap file; echo s > swap; mkdir -p file/in empty; echo n > file/in/n;"
        "chmod +x tool; ln a twin; ln -s a link; truncate -s 9M sparse; chmod 700 empty;"
        "mkdir -p shut/in; echo s > shut/in/s; chmod 0 shut/in/s shut/in shut"
    )
    before, plain = hood.snapshot(), hood.call(line)
    after = hood.snapshot()
    hood.records().undo(plain.id)
    result = hood.conversation().call(line, live=True)
    assert (result.outcome, result.status, hood.snapshot()) == ("applied", 0, after)
    assert (hood.ws / "a").samefile(hood.ws / "twin")
    for checkpoint in [c for c in hood.records().log() if not c.undone]:
        hood.records().undo(checkpoint.id)
    assert hood.snapshot() == before


def test_what_is_open_waits_and_what_has_landed_does_not_come_back(backend):
    hood, live = backend, Live(backend)
    database = (
        "import sqlite3, time; db = sqlite3.connect('{}', isolation_level=None);"
        "db.executescript('pragma journal_mode={}; create table t(x); insert into t values (1)');"
        "print(flush=True); time.sleep(99)"
    )
    for name, mode in (("wal.db", "wal"), ("plain.db", "persist")):
        live.run(f'read -r _ < <(python3 -c "{database.format(name, mode)}")')
    inode = live.run("exec 7> half; echo a >&7; echo done > done; stat -c '%i %z' done")
    live.flush()
    assert os.listdir(hood.ws) == ["done"]
    live.run("echo b >&7; exec 7>&-")
    until((hood.ws / "half").exists)
    assert (hood.read("half"), live.run("stat -c '%i %z' done")) == ("a\nb\n", inode)
    hood.records().undo()
    until(lambda: "half" not in live.run("ls"))

    assert live.end().outcome == "applied"
    for name in ("wal.db", "plain.db"):
        with closing(sqlite3.connect(hood.ws / name)) as db:
            assert db.execute("select x from t").fetchall() == [(1,)]


def test_a_denied_path_never_lands_and_holds_up_no_other(hood):
    hood.write({"keep": "k", "box/.env": "SECRET", "box/plain": "p"})
    live = Live(hood, policy=hood.policy({"who": "*", "deny": {"write": ["no/**", "*.no"]}}))
    live.run("mkdir no; echo x > no/x; mv keep keep.no; echo y > yes; mv box crate")
    live.flush()
    live.run("echo again > no/x; echo z > later")
    result = live.end()
    files = sorted(path for path, entry in hood.snapshot().items() if entry[0] == "file")
    assert files == ["box/.env", "crate/plain", "keep", "later", "yes"]
    assert (result.outcome, (hood.ws / "no").exists()) == ("refused", False)
    assert {"keep.no", "no/x"} <= {denial.target for denial in result.denials}


def test_a_file_that_is_rewritten_constantly_raises_one_question(hood):
    live = Live(hood, policy=hood.policy({"who": "*", "ask": {"write": ["asked*"]}}))
    records = hood.records()
    for number in range(4):
        live.run(f"echo {number} | tee asked asked-{number} > free")
        live.flush()
        assert (len(records.questions()), hood.read("free")) == (1, f"{number}\n")
    records.allow(records.questions()[0].id)
    live.flush()
    assert (hood.read("asked"), live.run("cat asked")) == ("0\n", "3\n")
    live.run("echo last > asked")
    result = live.end()
    assert (result.outcome, [q.id for q in records.questions()]) == ("held", [result.question])
    records.allow(result.question)
    assert (hood.read("asked"), hood.read("asked-3")) == ("last\n", "3\n")


def test_the_users_edit_wins_and_the_other_version_is_kept(hood):
    hood.write({"both": "old", "removed": "old"})
    live = Live(hood)
    live.run("exec 7> both 8> removed; echo theirs >&7; echo theirs >&8")
    hood.write({"both": "mine"})
    (hood.ws / "removed").unlink()
    live.flush()
    live.run("exec 7>&- 8>&-")
    until(lambda: live.run("ls; cat both") == "both\nmine")
    result = live.end()
    assert (hood.snapshot().keys(), hood.read("both")) == ({"both"}, "mine")
    assert "fumehood recover" in result.summary()
    assert sum(kept.files for kept in hood.records().recoverable()) == 2


def test_a_database_that_both_sides_use_is_never_mixed_and_no_row_vanishes_unsaid(hood):
    def inside(statement):
        code = (
            f"d = sqlite3.connect('a.db', isolation_level=None); print(*d.execute('{statement}'))"
        )
        output = live.run(f'python3 -c "import sqlite3; {code}; d.close()"')
        live.flush()
        return output.strip()

    with closing(sqlite3.connect(hood.ws / "a.db", isolation_level=None)) as db:
        db.executescript("pragma journal_mode=wal; create table t(x); create table u(x)")
        db.execute("pragma wal_checkpoint(truncate)")
        live = Live(hood)
        assert (inside("select * from t"), live.notes) == ("", [])
        inside("insert into u values (1)")
        db.execute("insert into t values (2)")
        live.flush()
        assert inside("select * from t union select * from u") == "(2,)"
        result = live.end()
        assert db.execute("select * from t union select * from u").fetchall() == [(2,)]
    assert (result.outcome, "a.db" in result.message) == ("held", True)


def test_deleting_many_files_bit_by_bit_is_asked_about_unless_they_are_build_output(hood):
    hood.repository({".gitignore": "out", **{f"src/{a}/{n}": "x" for a in "ab" for n in range(60)}})
    hood.write({f"out/{a}/{n}": "x" for a in "ab" for n in range(60)})
    live = Live(hood)
    for folder in ("out/a", "src/a", "out/b", "src/b"):
        assert hood.records().questions() == []
        live.run(f"rm -r {folder}")
        live.flush()
    assert (os.listdir(hood.ws / "out"), len(os.listdir(hood.ws / "src/b"))) == ([], 60)
    assert live.end().outcome == "held"


def test_another_project_in_the_workspaces_place_is_neither_shown_nor_changed(hood):
    live = Live(hood)
    live.run("exec 7> log; echo a >&7")
    hood.ws.rename(moved := hood.base / "moved")
    hood.write({"other": ""})
    until(lambda: any("was moved" in note for note in live.notes))
    assert live.run("ls") == "log\n"
    hood.records(moved).allow(live.end().question)
    assert (os.listdir(hood.ws), (moved / "log").read_text()) == (["other"], "a\n")


def test_a_link_in_the_mirror_brings_nothing_of_the_host_in(hood):
    (outside := hood.base / "outside").mkdir()
    (outside / "a").write_text("CANARY")
    flip = f"while :; do mkdir d; echo own > d/a; rm -r d; ln -s {outside} d; rm d; done 2>&-"
    live = Live(hood)
    live.run(f"{flip} & echo $! > /tmp/pid")
    for _ in range(10):
        live.flush()
        assert b"CANARY" not in repr(hood.snapshot()).encode()
    live.run("kill $(cat /tmp/pid); wait; rm -rf d; mkdir d; echo own > d/a")
    result = live.end()
    assert (hood.read("d/a"), os.listdir(outside)) == ("own\n", ["a"]), result.summary()


def test_git_lands_whole_and_only_without_a_lock(hood):
    hood.repository({"a": "a", ".env": "SECRET"})
    live = Live(hood, policy=hood.policy({"who": "*", "deny": {"write": ["no"]}}))

    def subjects():
        live.flush()
        assert hood.git("fsck", "--no-dangling") == ""
        return hood.git("log", "--format=%s").split()

    live.run("git status -s; echo b > a; git commit -qam second; touch .git/index.lock")
    assert (subjects(), hood.read("a")) == (["first"], "b\n")
    live.run("rm .git/index.lock")
    assert (subjects(), hood.git("status", "-s")) == (["second", "first"], "")
    hood.git("commit", "-q", "--allow-empty", "-m", "mine")
    until(lambda: "mine" in live.run("git log"))
    live.run("echo c > a; git commit -qam third")
    assert subjects() == ["third", "mine", "second", "first"]
    live.run("touch no; git add no; git commit -qm denied; git commit -q --allow-empty -m more")
    assert subjects()[0] == "third"
    live.run("git commit -q --allow-empty -m later")
    assert (live.end().outcome, hood.git("log", "-1", "--format=%s")) == ("refused", "third\n")
    assert (hood.read(".env"), hood.git("status", "-s")) == ("SECRET", "")


def test_a_time_limit_holds_and_the_rest_is_recoverable(hood):
    line = "exec 7> half; echo a >&7; sleep 99"
    limited = hood.policy({"who": "*", "limits": {"seconds": 0.5}})
    for options in (("--timeout", "0.5"), ("--policy", limited)):
        done = hood.cli("exec", "--live", *options, "--", "bash", "-c", line)
        assert (done.returncode, os.listdir(hood.ws)) == (124, [])
    hood.cli("recover")
    assert hood.read("half") == "a\n"


def test_nothing_lands_once_a_hidden_file_may_have_been_read(hood):
    (shown := hood.base / "shown").mkdir()
    live = Live(hood, policy=hood.policy({"who": "*", "allow": {"read": [f"{shown}/**"]}}))
    (shown / "plain").write_text("plain")
    live.run(f"cp {shown}/plain .; (until cp {shown}/.env copy; do sleep 0.01; done) 2>&- &")
    live.flush()
    (shown / ".env").write_text("SECRET")
    assert "appeared during the call" in live._result().message
    assert os.listdir(hood.ws) == ["plain"]


def test_it_is_ended_when_the_policy_changes_and_sees_nothing_that_is_then_hidden(hood):
    live = Live(hood, policy=hood.policy())
    live.run("exec 7> last; (until cat private >&7; do sleep 0.01; done) 2>&- &")
    hood.policy({"who": "*", "deny": {"read": ["private"]}})
    hood.write({"private": "CANARY"})
    result = live._result()
    assert (result.outcome, "the policy has changed" in result.message) == ("failed", True)
    assert hood.read("last") == ""


def test_a_port_that_cannot_be_published_runs_nothing(hood, port):
    rule = {"who": "*", "allow": {"net": [f"127.0.0.1:{port}"]}}
    conversation = hood.conversation(policy=hood.policy(rule))
    for ports in ([port], [80], [70000], ["8000"], range(2000, 2100)):
        result = conversation.call("touch ran", publish=ports)
        assert (result.outcome, result.status) == ("invalid", None)
    assert hood.cli("exec", "--publish", "http", "--", "true").returncode != 0
    assert os.listdir(hood.ws) == []
