"""Commits and tags are signed outside, with real keys, and verified by the host's git."""

import base64
import os
import subprocess
import tempfile

import pytest
from hypothesis import given, strategies as st

from fumehood import Answer
from fumehood.runtime.host.signing.objects import MAX_OBJECT, parse_object
from support import write
from support.key_search import SEARCH

ME = "Test Name <test@example.com>"
DAY = """set -e
git switch -qc topic; echo 1 > b; git add b; git commit -qm b; git commit -q --amend -m amended
git switch -q main; echo 2 > a; git commit -qam a; git rebase -q main topic; git tag -m one v1
git switch -q main; git merge -q --no-ff --no-edit v1; git commit -q --amend -m merged
git tag -am two v2"""
COMMIT = "git commit -q --allow-empty -m x"


def configure(hood, **settings):
    for name, value in settings.items():
        hood.git("config", "--global", name.replace("_", "."), str(value))


def new_ssh_key(path):
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()


@pytest.fixture
def signs(hood):
    """A repository whose user signs with an SSH key, and a policy that allows that."""
    hood.repository({"a": "1"})
    public = new_ssh_key(hood.home / ".ssh/key")
    write(hood.home, {"signers": f"test@example.com {public}\n"})
    configure(hood, commit_gpgSign="true", tag_gpgSign="true", gpg_format="ssh")
    configure(hood, user_signingKey="~/.ssh/key.pub", gpg_ssh_allowedSignersFile="~/signers")
    return {"policy": hood.policy({"who": "agent", "allow": {"secret": ["signing-key"]}})}


@pytest.fixture
def gnupg(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # A short path, for its agent's socket.
        monkeypatch.setenv("GNUPGHOME", folder)
        new = ["gpg", "-q", "--batch", "--passphrase", "", "--quick-gen-key", ME, "ed25519"]
        subprocess.run(new, check=True, capture_output=True)
        yield folder
        subprocess.run(["gpgconf", "--kill", "all"], check=True)


def check_a_days_work(hood, **options):
    hood.ok(DAY, **options)
    assert hood.git("log", "--format=%G?", "main").split() == ["G", "G", "G", "N"]
    assert "\nmergetag object" in hood.git("cat-file", "commit", "main")
    hood.git("verify-commit", "main", "topic")
    hood.git("verify-tag", "v1", "v2")


def test_a_days_work_is_signed_with_an_ssh_key_after_one_question(backend, signs):
    asked = []

    def ask(question, *_):
        asked.append(([(i.action, i.target) for i in question.items], question.context["remarks"]))
        return Answer(allow=True, always=True)

    check_a_days_work(backend, ask=ask)
    assert asked == [([("secret", "signing-key")], (f"To sign, as {ME}, the commit: b",))]
    backend.ok(COMMIT)
    entries = [entry for entry in backend.json("audit") if entry["event"] == "sign"]
    assert [entry["kind"] for entry in entries].count("tag") == 2


def test_a_days_work_is_signed_with_a_gpg_key_that_stays_outside(hood, signs, gnupg):
    configure(hood, gpg_format="openpgp")
    hood.git("config", "--global", "--unset", "user.signingKey")
    check_a_days_work(hood, **signs)
    assert hood.ok(f"{COMMIT}; gpg -K; ls {gnupg} || true", **signs) == ""
    hood.git("config", "--global", "user.signingKey", "nobody@example.com")
    assert "gpg failed outside: gpg: skipped" in hood.call(COMMIT, **signs).summary()
    hood.write({"gpg.conf": ""})
    os.symlink(hood.ws / "gpg.conf", f"{gnupg}/gpg.conf")
    assert "gpg.conf must be an absolute path outside" in hood.call(COMMIT, **signs).summary()


def test_a_key_in_an_agent_signs_and_no_key_is_found_inside(hood, signs, monkeypatch):
    key, socket = hood.home / ".ssh/key", hood.base / "agent"
    public, line = key.with_suffix(".pub").read_text().strip(), key.read_bytes().splitlines()[4]
    assert len(base64.b64decode(line[:68])) == 51  # It has the private part.
    hood.write({"search.py": SEARCH})
    seed = base64.b64decode(b"".join(key.read_bytes().splitlines()[1:-1]))[161:193]
    searches = [f"python3 search.py {x[::-1].hex()} {hood.home}/.ssh" for x in (line, seed)]
    hood.write({"hooks/post-commit": "\n".join(["#!/bin/sh", *searches])})  # git still runs then.
    commit = COMMIT.replace("git", "chmod +x hooks/*; git -c core.hooksPath=hooks")
    found = hood.ok(f"{commit} 2>&1; git verify-commit HEAD", **signs)
    assert found == "found [] None\n" * 2
    control = f"echo {line.decode()} > /tmp/copy; COPY={line.decode()} sleep 9 & sleep 0.1"
    assert "['environment', 'file', 'memory']" in hood.ok(f"{control}; {searches[0]}")

    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
            subprocess.run(["ssh-add", "-q", key], check=True)
            key.unlink()
            configure(hood, user_signingKey=f"key::{public}")
            hood.ok(COMMIT, **signs)
            hood.git("config", "--global", "--unset", "user.signingKey")
            configure(hood, gpg_ssh_defaultKeyCommand="ssh-add -L")
            hood.ok(COMMIT, **signs)
        finally:
            agent.terminate()
    assert hood.git("log", "--format=%G?").split() == ["G", "G", "G", "N"]


def test_nothing_is_signed_without_a_verdict_or_for_another_purpose(hood, signs):
    channel = "/run/fumehood/channel sign"
    denies = hood.policy({"who": "*", "deny": {"secret": ["*"]}}, name="denies.yaml")
    for command, options, cause in [
        (COMMIT, {}, "fumehood approvals allow"),
        (COMMIT, {"policy": denies}, "may not use the secret signing-key"),
        (f"GIT_COMMITTER_EMAIL=boss@example.com {COMMIT}", signs, f"<boss@example.com>, not {ME}"),
        (f"echo a release | {channel}", signs, "neither a commit nor a tag"),
        (f"git cat-file commit HEAD | {channel} -n", signs, "not one of git's"),
        (f"head -c {MAX_OBJECT + 1} /dev/zero | {channel}", signs, "over 1024 KiB"),
        (f"{COMMIT} -S{hood.home}/.ssh/other", signs, "only with the key of your global"),
    ]:
        result = hood.call(command, **options)
        assert (result.status != 0, result.stdout) == (True, b""), command
        assert cause in result.summary(), result.stderr
    assert hood.git("log", "--format=%s") == "first\n"
    assert "BEGIN SSH SIGNATURE" in hood.ok(f"git cat-file commit HEAD | {channel}", **signs)


def test_a_second_person_approves_one_object(hood, signs):
    rule = {"who": "*", "ask": {"secret": ["signing-key"]}, "approver": "other"}
    hood.call(COMMIT, policy=hood.policy(rule))
    (question,) = hood.records().questions()
    assert question.items[0].target.startswith("signing-key for sha256:")


def test_a_key_that_the_call_made_signs_inside(hood, signs):
    own = "ssh-keygen -q -t ed25519 -N '' -f /tmp/k; git init -q /tmp/r; cd /tmp/r"
    assert "gpgsig" in hood.ok(f"{own}; {COMMIT} -S/tmp/k; git cat-file commit HEAD")


def test_only_settings_that_no_call_could_have_written_count(hood, signs):
    ran = hood.base / "ran"
    hood.write({"tool": f'#!/bin/sh\ntouch {ran}\nexec ssh-keygen "$@"\n'})
    os.chmod(hood.ws / "tool", 0o755)
    outside = hood.home / "tool"
    outside.hardlink_to(hood.ws / "tool")
    direct = "git cat-file commit HEAD | /run/fumehood/channel sign"
    hood.git("config", "gpg.ssh.program", str(outside))
    hood.git("config", "user.email", "boss@example.com")
    hood.ok(direct, **signs)
    hood.git("config", "--unset", "gpg.ssh.program")
    assert "own settings do not count" in hood.call(COMMIT, **signs).summary()
    hood.git("config", "--unset", "user.email")

    configure(hood, gpg_ssh_program=hood.ws / "tool")
    assert "an absolute path outside the workspace" in hood.call(COMMIT, **signs).summary()
    hood.write({"more": f"[include]\npath = {hood.home}/work\n"})
    write(hood.home, {"work": f'[gpg "ssh"]\nprogram = {outside}\n'})
    configure(hood, include_path=hood.ws / "more")
    assert "which a call could have written" in hood.call(COMMIT, **signs).summary()
    assert not ran.exists()

    hood.git("config", "--global", "--unset", "include.path")
    hood.git("config", "--global", f"includeIf.gitdir:{hood.ws}/.path", "~/work")
    hood.ok(COMMIT, **signs)
    assert (ran.exists(), hood.git("log", "-1", "--format=%G?")) == (True, "G\n")


WHO = f"{ME} 1700000000 +0100"
HEADS = {
    "commit": [f"tree {'a' * 40}", f"parent {'b' * 40}", "author A <a@b> 1 -0000", f"committer {WHO}"],
    "tag": [f"object {'a' * 64}", "type commit", "tag v1", f"tagger {WHO}"],
}  # fmt: skip
LINES = st.sampled_from([*HEADS["commit"], *HEADS["tag"], "gpgsig x", " more", "pusher x", ""])
CHARACTERS = "ab1 <>@+-\r\t\xe9"
NOISE = st.text(CHARACTERS, min_size=1, max_size=12)


@given(st.sampled_from(list(HEADS)), st.text(CHARACTERS + "\n"))
def test_a_message_cannot_change_who_signs(kind, message):
    text = "\n".join([*HEADS[kind], "", f"committer B <b@c> 1 +0000\n\n{message}"]).encode()
    assert (parse_object(text).kind, parse_object(text).signer) == (kind, ME.encode())
    assert parse_object(text + b"\0") is parse_object(text + b"x" * MAX_OBJECT) is None
    assert (parse_object(text + b"\n-----BEGIN PGP SIGNATURE-----") is None) == (kind == "tag")


@given(st.sampled_from(list(HEADS)), st.integers(0, 4), st.integers(0, 1), st.lists(LINES | NOISE))
def test_any_other_order_of_headers_is_refused(kind, at, dropped, added):
    lines = [*HEADS[kind][:at], *added[:3], *HEADS[kind][at + dropped :], "", "message"]
    head, (tree, parent, *people) = lines[: lines.index("")], HEADS["commit"]
    is_valid = head in (HEADS["tag"], *([tree, *[parent] * n, *people] for n in range(5)))
    assert (parse_object("\n".join(lines).encode()) is not None) == is_valid
