"""`doctor` fails on what would fail a call, and both name the file and the remedy."""

import os
import shutil
import sqlite3
from contextlib import closing

from fumehood import doctor
from fumehood.runtime.api.doctor.stores import check_stores
from support import with_tmpfs, write

STORES = "approvals checkpoints conversations memory registry secrets usage workflows"


def failures(checks):
    return [f"{check.detail}\n{check.fix}" for check in checks if check.status == "failed"]


def sql(file, statement):
    with closing(sqlite3.connect(file)) as db:
        db.execute(statement)


def test_a_damaged_store_is_named_by_the_call_and_by_doctor(hood):
    hood.ok("touch a")
    assert failures(doctor(backend="bwrap")) == []
    file = hood.state / "checkpoints.db"
    whole = file.read_bytes()
    for damage, said, fix in [
        (lambda: file.write_text("junk" * 99), "is damaged", "move checkpoints.db* away"),
        (lambda: file.write_bytes(whole[:4096].ljust(len(whole), b"x")), "is damaged", "backup"),
        (lambda: sql(file, "DROP TABLE checkpoints"), "is damaged", "backup"),
        (lambda: sql(file, "PRAGMA user_version = 99"), "was written by a newer", "upgrade"),
    ]:
        damage()
        (found,) = failures(check_stores(hood.state))
        for text in (found, hood.call("touch b").summary()):
            assert (f"{file} {said}" in text, fix in text) == (True, True), text
        for part in hood.state.glob("checkpoints.db*"):
            part.unlink()
        file.write_bytes(whole)
    names = [*(f"{name}.db" for name in STORES.split()), "secrets.sealed", "audit.jsonl"]
    write(hood.state, dict.fromkeys(names, "junk\n" * 99))
    done = hood.cli("doctor", "--backend", "bwrap")
    failed = [line for line in done.stdout.splitlines() if line.startswith("failed")]
    assert (done.returncode, done.stdout.count("  fix  ")) == (125, len(names))
    assert [str(hood.state / n) in line for n, line in zip(names, failed, strict=True)] == [
        True
    ] * 10


def test_what_is_in_the_way_in_the_state_is_named(hood):
    hood.ok("touch a")
    for name in ("audit.jsonl", "checkpoints/lock", "homes", "checkpoints/store.git/objects"):
        path = hood.state / name
        path.rename(aside := hood.base / "aside")
        path.mkdir() if aside.is_file() else path.touch()
        assert [f"{path} is not a" in text for text in failures(check_stores(hood.state))] == [True]
        shutil.rmtree(path) if aside.is_file() else path.unlink()
        aside.rename(path)
    assert "holds fumehood's own state" in failures(doctor(hood.state, backend="bwrap"))[0]


def test_bad_variables_and_profiles_are_named(hood, monkeypatch):
    for name in ("CHECKPOINT_MIB", "EXPIRY_DAYS", "SKILL_BUDGET", "BACKEND", "STAGE", "MODEL"):
        with monkeypatch.context() as patch:
            patch.setenv(f"FUMEHOOD_{name}", "lots")
            assert [f"FUMEHOOD_{name}" in text for text in failures(doctor())] == [True]
    monkeypatch.setenv("FUMEHOOD_BAKEND", "docker")
    write(hood.state, {"profiles.yaml": "version: 1\nprofile: {}"})
    done = hood.cli("doctor", "--backend", "bwrap")
    assert (done.returncode, "did you mean FUMEHOOD_BACKEND?" in done.stdout) == (78, True)
    assert f"{hood.state}/profiles.yaml" in done.stdout


def test_a_read_only_state_fails_the_call_and_doctor(hood):
    hood.ok("true")
    prefix = [*with_tmpfs(hood.home, 4096), "--ro-bind", hood.state, hood.state]
    for command in (["doctor"], ["exec", "true"]):
        done = hood.cli(*command, prefix=prefix)
        said = done.stdout + done.stderr
        assert (done.returncode, f"Read-only file system: {hood.state}" in said) == (125, True)
        assert "set FUMEHOOD_HOME elsewhere" in said


def test_on_a_full_disk_doctor_fails_and_gc_frees_space(hood):
    script = """
        head -c 2M /dev/urandom > big; "$@" exec rm big
        head -c 99M /dev/zero > "$FUMEHOOD_HOME/filler"
        "$@" doctor --backend bwrap >&2; echo $?; "$@" gc --keep-days 0; echo $?
        "$@" exec touch a; echo $?
    """
    hood.state.mkdir()
    prefix = [*with_tmpfs(hood.state, 64 << 20), "--chdir", hood.ws, "sh", "-c", script, "sh"]
    done = hood.cli(prefix=prefix, env=os.environ)
    assert done.stdout.split() == ["125", "0", "0"], done.stderr
    assert f"No space left on device: {hood.state}\n" in done.stderr
    assert "forgot 1 checkpoint" in done.stderr
