"""A job's checkout, its changes on their way, and its patch, with no database."""

import io
import json
import os
import shutil
import subprocess
import zipfile
from contextlib import closing

import pytest

from fumehood import FumehoodError
from fumehood.rollback import Workspace
from fumehood.runtime.fleet.address import DbAddress
from fumehood.runtime.fleet.git import commit_of, patch_of
from fumehood.runtime.fleet.sources import Sources, source_url
from fumehood.runtime.fleet.worker.changeset_zip import packed, unpacked
from support import snapshot

GIT = shutil.which("git")
FILES = {
    ".gitignore": "*.log\nbuild/\n", "kept.log": "1\n", "gone": "x\n", "run.sh": "ls\n", "file": "f\n",
    "folder/a": "a\n", "crlf.txt": "a\r\nb\r\n", ".gitattributes": "* filter=mark diff=mark text\n",
}  # fmt: skip
CHANGES = r"""
    printf '\0\1\377' > blob; rm gone file; chmod +x run.sh; ln -s run.sh link; rm -r folder; echo f > folder
    mkdir file build empty; echo in > file/in; echo 2 >> kept.log; touch new.log build/out; printf 'c\r\n' >> crlf.txt
    echo odd > "$(printf ':(top)a "b"\n\351\\')"; git init -q --template= nested; echo n > nested/n
"""


def checkout(hood, name, source=None):
    source, place = source or hood.base / "repos/app", hood.base / name
    place.mkdir()
    commit = hood.git("rev-parse", "HEAD", cwd=hood.base / "repos/app").strip()
    with closing(Sources([f"{hood.base}/repos/"], place, GIT)) as sources:
        sources.check_out(f"file://{source}", commit, place / "ws", place / "base")
    return place / "ws", place / "base", commit


def test_changes_of_every_kind_travel_and_come_back_with_nothing_run(hood):
    repository, ran = hood.base / "repos/app", hood.base / "ran"
    hood.repository(FILES, repository)
    traps = f'[core]\nfsmonitor = "touch {ran}"\n[filter "mark"]\nclean = "touch {ran}; cat"\nsmudge = "touch {ran}; cat"\n'
    with open(hood.home / ".gitconfig", "a") as settings:
        settings.write(traps)
    (root, base, commit), (second, _, _) = checkout(hood, "one"), checkout(hood, "two")
    conversation = hood.conversation(root)
    assert conversation.call("git status --short; git log --format=%s").stdout == b"first\n"
    held = conversation.call(
        f"{CHANGES} cat | tee -a .git/config nested/.git/config", stdin=traps.encode()
    )
    hood.records(root).allow(held.question)
    history = conversation._state.history
    digest = history.log(str(root))[0].stage

    history.apply(unpacked(history, Workspace(str(second)), packed(history, digest)), "ab", "", ())
    assert snapshot(second) == snapshot(root)

    made = patch_of(GIT, base, commit, str(root), history.load(digest).manifest.changes)
    result = commit_of(GIT, repository / ".git", commit, made, "A job", "alice", 1)
    assert not ran.exists()
    listed = subprocess.check_output([GIT, "ls-tree", "-rz", result], cwd=repository).split(b"\0")[
        :-1
    ]
    found = {
        os.fsdecode(row[53:]): (
            row[:6],
            subprocess.check_output([GIT, "cat-file", "blob", row[12:52]], cwd=repository),
        )
        for row in listed
    }
    plain = {
        ".gitattributes": FILES[".gitattributes"],
        ".gitignore": FILES[".gitignore"],
        "kept.log": "1\n2\n",
        "folder": "f\n",
    }
    plain |= {
        "file/in": "in\n",
        "crlf.txt": "a\nb\nc\r\n",
        "nested/n": "n\n",
        ':(top)a "b"\n\udce9\\': "odd\n",
    }
    assert found == {name: (b"100644", text.encode()) for name, text in plain.items()} | {
        "blob": (b"100644", b"\0\1\xff"),
        "run.sh": (b"100755", b"ls\n"),
        "link": (b"120000", b"run.sh"),
    }
    hood.git("status", cwd=root)
    assert ran.exists()


def test_a_patch_has_a_limit(hood, monkeypatch):
    hood.repository({"a": "a"}, hood.base / "repos/app")
    root, base, commit = checkout(hood, "one")
    (conversation := hood.conversation(root)).call("head -c 2000 /dev/urandom > large")
    history = conversation._state.history
    changes = history.load(history.log(str(root))[0].stage).manifest.changes
    for limit in (1000, 2100):  # The file is over the first, and only its patch over the second.
        monkeypatch.setattr("fumehood.runtime.fleet.git.MAX_BYTES", limit)
        with pytest.raises(FumehoodError, match="patch, and the files in it, may hold"):
            patch_of(GIT, base, commit, str(root), changes)


def test_a_worker_fetches_only_from_where_it_was_told(hood):
    hood.repository({"a": "a"}, hood.base / "repos/app")
    for name in ("private", "repos-private"):
        shutil.copytree(hood.base / "repos/app", hood.base / name)
    (hood.base / "repos/link").symlink_to("../private")
    assert snapshot(checkout(hood, "fine")[0])["a"] == ("file", 0o644, b"a")
    for number, name in enumerate(
        ("private", "repos-private", "repos/../private", "repos/%2e%2e/private", "repos/link")
    ):
        with pytest.raises(FumehoodError, match="this worker takes no jobs from"):
            checkout(hood, f"job{number}", f"{hood.base}/{name}")
    for text in (
        "ext::sh -c id",
        "--upload-pack=id",
        "https://a.example/*",
        "https://a:b@a.example/x",
        "git://a.example/x",
        "",
    ):
        with pytest.raises(FumehoodError):
            source_url(text)


@pytest.mark.parametrize(
    "changes",
    [
        [["../out", ["folder", 0o755, ""]]],
        [["{base}/out", ["folder", 0o755, ""]]],
        [["a", ["file", 0o4755, "ab"]]],
        [["a", ["file", 0o644, "cd"]]],
        7,
    ],
)
def test_a_changeset_zip_that_is_not_as_it_must_be_is_refused(hood, changes):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(
            "changes.json",
            json.dumps({"version": 1, "changes": changes}).replace("{base}", str(hood.base)),
        )
        archive.writestr("ab", "x")
    with pytest.raises(FumehoodError, match="damaged"):
        unpacked(hood.records()._history, Workspace(str(hood.ws)), buffer.getvalue())


def test_an_address_keeps_its_password_to_itself():
    for url in (
        "postgres://w:hunter%402@db:5/fleet?sslmode=require",
        "postgresql://w@db:5/fleet?password=hunter%402",
    ):
        address = DbAddress.of(url)
        assert (address.shown, address.passwords, "hunter" in repr(address)) == (
            "postgresql://w@db:5/fleet",
            ("hunter@2",),
            False,
        )
    assert DbAddress.of("postgresql://w:5%zz@db/x").url == "postgresql://w:5%25zz@db/x"
    for password in (
        "hunter/2",
        "2/hunter",
        "2#hunter",
        "2?hunter",
        "a@hunter",
        "[hunter",
        "hunter%00",
    ):
        with pytest.raises(FumehoodError, match="cannot be read") as caught:
            DbAddress.of(f"postgresql://w:{password}@db/fleet")
        assert "hunter" not in caught.value.result.summary()


def test_a_folder_of_sources_is_taken_by_its_real_place_and_no_further(hood):
    hood.repository({"a": "a"}, hood.base / "repos/app")
    shutil.copytree(hood.base / "repos/app", hood.base / "repos.git")
    with pytest.raises(FumehoodError, match="this worker takes no jobs from"):
        checkout(hood, "beside", hood.base / "repos.git")
    (hood.base / "srv").symlink_to("repos")
    commit = hood.git("rev-parse", "HEAD", cwd=hood.base / "repos/app").strip()
    with closing(Sources([f"file://{hood.base}/srv/"], hood.base, GIT)) as sources:
        sources.check_out(f"file://{hood.base}/srv/app", commit, hood.ws / "a", hood.ws / "b")
    assert hood.read("a/a") == "a"


@pytest.mark.parametrize("path", ["../out", ".git/hooks/x", "a/.GIT/config", "git~1/config"])
def test_a_hostile_patch_becomes_no_commit(hood, path):
    hood.repository({"b": "b"}, repository := hood.base / "app")
    parent = hood.git("rev-parse", "HEAD", cwd=repository).strip()

    def commit(name):
        text = f"diff --git a/{name} b/{name}\nnew file mode 100755\n--- /dev/null\n+++ b/{name}\n -0,0 +1 \n+x\n"
        return commit_of(GIT, repository / ".git", parent, text.encode(), "m", "e\x9b2J", 1)

    assert "\x9b" not in hood.git("cat-file", "commit", commit("fine"), cwd=repository)
    with pytest.raises(FumehoodError, match="invalid path"):
        commit(path)
