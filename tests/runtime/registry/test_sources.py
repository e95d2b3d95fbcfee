import gzip
import io
import json
import os
import stat
import subprocess
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import FumehoodError, Registry, list_skills, load_skill
from fumehood.runtime.registry.sources import origin_of, tree as trees
from fumehood.runtime.skills.installed.database import Origin
from fumehood.sandbox import remove
from support import examples, snapshot, write
from support.index import tarred, zipped
from support.skills import install, manifest, update

GOOD = [("s/SKILL.md", manifest("s"))]


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


def refused(hood, source, cause, **options):
    with pytest.raises(FumehoodError, match=cause):
        install(source, **options)
    assert (list_skills(), list(hood.state.glob("s[tc]*/*"))) == ([], [])


def archive(hood, data, name="a.tgz"):
    (hood.base / name).write_bytes(data)
    return hood.base / name


def test_every_kind_of_source_gives_the_same_bytes(hood, net):
    files = {"SKILL.md": manifest("s"), "scripts/é x.py": "print(1)\r\n"}
    hood.repository({f"s/{name}": text for name, text in files.items()}, hood.base / "repo")
    wrapped = {f"top/s/{name}": text for name, text in files.items()}
    (net.files / "s.zip").write_bytes(zipped(files))
    from_windows = {name.replace("/", "\\"): text for name, text in wrapped.items()}
    digest = load_skill(hood.base / "repo/s").digest
    for source in (
        hood.base / "repo",
        hood.base / "repo/s/SKILL.md",
        f"file://{hood.base}/repo#main:s",
        f"{net.plain.url}/files/s.zip",
        archive(hood, zipped(from_windows | {"__MACOSX/top/s/._SKILL.md": "\0"}), "a.skill"),
        *(archive(hood, tarred(wrapped, f"w:{c}"), f"a{c}") for c in ("", "gz", "bz2", "xz")),
    ):
        assert (install(source), load_skill("s").digest) == (["s"], digest)
        with Registry() as registry:
            registry.remove("s")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../x", "x")], "is a path that leaves it"),
        ([("s/../../x", "x")], "is a path that leaves it"),
        ([("/tmp/x", "x")], "is a path that leaves it"),
        ([("s/l", link("/etc/passwd"))], "is a link that leaves it"),
        ([("elsewhere", link("../x"))], "is a link that leaves it"),
        ([("s/a", link("..")), ("s/b", link("a/.."))], "s/b is a link that leaves it"),
        ([("s/a", link("b")), ("s/b", link("a"))], "or loops"),
        ([("s/l", link(".")), ("s/l/x", "x")], "is written through"),
        ([("s/l/x", "x"), ("s/l", link("."))], "is written through"),
        ([("s/./SKILL.md", "another")], "is in it twice"),
        ([("s/h", link("../etc/passwd", tarfile.LNKTYPE))], "is a hard link that leaves it"),
        ([("s/d", {"type": tarfile.CHRTYPE})], "is a device"),
        ([("s/p", {"type": tarfile.FIFOTYPE})], "or a pipe"),
        ([("s/" + "d/" * 40 + "x", "x")], "folders deep"),
        ([("s/" + "n" * 300, "x")], "too long a name"),
        ([("s/all", link(".."))], "folders deep, counting links"),
        ([("s/x", {"pax_headers": {"comment": "x" * 100_000}})], "list of files is too large"),
    ],
)
def test_a_hostile_tar_is_refused(hood, members, cause):
    refused(hood, archive(hood, tarred(GOOD + members)), cause)
    assert install(archive(hood, tarred(GOOD))) == ["s"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "mode", "method", "cause"),
    [
        ("..\\x", 0, zipfile.ZIP_STORED, "a path that leaves it"),
        ("s/l", stat.S_IFLNK, zipfile.ZIP_STORED, "a link that leaves it"),
        ("s/SKILL.md", 0, zipfile.ZIP_STORED, "in it twice"),
        ("s/d", stat.S_IFBLK, zipfile.ZIP_STORED, "a device"),
        ("s/x", 0, zipfile.ZIP_BZIP2, "another method"),
    ],
)
def test_a_hostile_zip_is_refused(hood, name, mode, method, cause):
    data = io.BytesIO(zipped(dict(GOOD)))
    with zipfile.ZipFile(data, "a") as opened:
        member = zipfile.ZipInfo(name)
        member.external_attr = (mode | 0o644) << 16
        opened.writestr(member, "../../x", method)
    refused(hood, archive(hood, data.getvalue()), cause)


def test_a_damaged_archive_gets_a_sentence(hood):
    members = [*GOOD, ("s/x", os.urandom(9000))]
    plain, packed, zip_ = tarred(members, "w:"), tarred(members), zipped(dict(members))
    for data in (
        b"",
        b"<html>Not found</html>",
        plain[:1024],
        plain[:1024] + b"x" * 512 + plain[1536:],
        packed[:5000],
        packed[:-8] + bytes(8),
        zip_[:5000],
        zip_[:5000] + b"x" * 9 + zip_[5009:],
    ):
        refused(hood, archive(hood, data), "is damaged")


def test_a_size_is_refused_as_it_is_claimed(hood):
    member = tarfile.TarInfo("s/big")
    member.size = (1 << 30) + 1
    refused(hood, archive(hood, gzip.compress(member.tobuf())), "is too large")


def test_the_limits_count_what_is_written(hood, monkeypatch):
    big = ("shared/big", bytes(600_000))
    sources = [
        zipped(dict([*GOOD, big, ("s/more", bytes(600_000))])),
        tarred([*GOOD, big, ("s/twin", link("shared/big", tarfile.LNKTYPE))]),
        tarred([*GOOD, big, ("s/a", link("../shared")), ("s/b", link("../shared"))]),
        tarred(
            [("s/SKILL.md", manifest("s", "x" * 400_000))]
            + [(f"{n}/SKILL.md", link("../s/SKILL.md")) for n in "tuv"]
        ),
        tarred(GOOD + [(f"s/{n}/x", "") for n in range(30)]),
    ]
    with monkeypatch.context() as smaller:
        smaller.setattr(trees, "MAX_BYTES", 1 << 20)
        smaller.setattr(trees, "MAX_ENTRIES", 50)
        for data in sources:
            refused(hood, archive(hood, data), "is too large")
    assert [install(archive(hood, data)) for data in sources] == [["s"]] * 5


def test_links_within_the_source_are_kept_or_copied_and_modes_are_plain(hood):
    members = [
        ("LICENSE", "text"),
        ("s/LICENSE", link("../LICENSE")),
        ("s/own", link("SKILL.md")),
        ("s/around", link("../s/run")),
        ("s/run", {"mode": 0o6777}),
        ("s/.git/config", "left out"),
    ]
    install(archive(hood, tarred(GOOD + members)))
    assert snapshot(load_skill("s").folder) == {
        "SKILL.md": ("file", 0o644, manifest("s").encode()),
        "LICENSE": ("file", 0o644, b"text"),
        "own": ("link", "SKILL.md"),
        "around": ("file", 0o755, b""),
        "run": ("file", 0o755, b""),
    }


_PATHS = st.lists(st.sampled_from(["s", "a", "b", "..", "."]), min_size=1, max_size=3).map("/".join)


@settings(max_examples=examples(150))
@given(st.dictionaries(st.sampled_from(["a", "b", "s/a", "s/b", "s/s/a"]), st.none() | _PATHS))
def test_no_copy_has_a_link_that_the_kernel_would_follow_out(tmp_path, entries):
    tree, target = trees.SourceTree("t", "t"), tmp_path / "copy"
    remove(target)
    tree.add("s/x", trees.File(1, False, lambda: [b"x"]))
    for path, entry in entries.items():
        tree.add(path, entry)
    try:
        tree.copy("s", target)
    except FumehoodError:
        return
    for path in snapshot(target):
        assert os.path.realpath(target / path).startswith(f"{target}")


def test_a_folder_with_a_link_that_leaves_it_is_refused(hood):
    skill = hood.skill("s")
    (skill / "key").symlink_to(hood.home / ".gitconfig")
    refused(hood, skill, "key is a link that leaves it")


@pytest.mark.parametrize("target", ["../.env", "../s/.env", ".."])
def test_a_folder_gives_a_skill_no_copy_of_the_persons_files(hood, target):
    hood.write({"s/SKILL.md": manifest("s"), ".env": "key", "s/.env": "key"})
    (hood.ws / "s/own").symlink_to(".env")
    (hood.ws / "s/notes").symlink_to(target)
    refused(hood, hood.ws, "notes is a link by way of what is outside its skill")
    (hood.ws / "s/notes").unlink()
    assert (install(hood.ws), os.readlink(load_skill("s").folder / "own")) == (["s"], ".env")


def test_a_tar_with_many_headers_takes_little_memory(hood):
    def packed(shared, own):
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz", pax_headers=shared) as opened:
            for number in range(200):
                member = tarfile.TarInfo(f"other/{number}")
                member.pax_headers = own
                opened.addfile(member)
        return archive(hood, data.getvalue())

    refused(hood, packed({f"k{n}": "v" for n in range(100)}, {}), "list of files is too large")
    source = packed({"comment": "as git writes it"}, {"comment": "x" * 50_000})
    tracemalloc.start()
    try:
        refused(hood, source, "has no skill")
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_only_commits_of_branches_and_tags_are_taken(hood):
    repo, commits, digests = hood.base / "repo", {}, {}
    hood.repository({"SKILL.md": manifest("s")}, repo)
    for name, steps in {
        "old": [],
        "main": [],
        "side": ["checkout -q -b side"],
        "pull": ["checkout -q --detach"],
    }.items():
        write(repo, {"SKILL.md": manifest("s", name)})
        for step in (*steps, f"commit -qam {name}"):
            hood.git(*step.split(), cwd=repo)
        commits[name] = hood.git("rev-parse", "HEAD", cwd=repo).strip()
        digests[name] = load_skill(repo).digest
    for step in ("update-ref refs/pull/1/head HEAD", "checkout -q main"):
        hood.git(*step.split(), cwd=repo)
    for ref in ("refs/pull/1/head", "pull/1/head", commits["pull"], commits["pull"][:9]):
        refused(hood, f"file://{repo}#{ref}", "could not be fetched|any branch or tag")

    def locked(name, ref):
        entry = {"via": "git", "location": f"file://{repo}", "ref": ref}
        entry |= {"commit": commits[name], "digest": digests[name]}
        hood.write({"lock": json.dumps({"version": 1, "skills": {"s": entry}})})
        with Registry() as registry:
            return registry.plan_locked("lock").steps[0].version.origin.commit

    for name, ref in (("pull", "main"), ("pull", ""), ("side", "main"), ("side", commits["old"])):
        with pytest.raises(FumehoodError, match="in the history of"):
            locked(name, ref)
    for name, ref in (("main", "main"), ("old", "main"), ("side", ""), ("old", commits["old"])):
        assert locked(name, ref) == commits[name]


def test_a_token_in_a_query_is_neither_taken_nor_repeated():
    url = "https://example.com/s.zip?ref_type=heads"
    assert origin_of(url).location == url
    for text in (f"{url}&private_token=hush", f"{url};t=hush", "ftp://example.com/s?hush"):
        with pytest.raises(FumehoodError, match="such a query") as caught:
            origin_of(text)
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize("name", ["..", ".", ".git", "x" * 70])
def test_a_name_is_never_a_path(hood, name):
    refused(hood, archive(hood, tarred({"SKILL.md": manifest(name)})), "cannot be the name")


def crafted(hood, entries):
    """A repository whose one commit has these entries, which git would never make itself."""
    repo = hood.base / "crafted"
    remove(repo)
    hood.git("init", "-q", "--bare", "--template=", "-b", "main", str(repo))

    def put(kind, data):
        command = ["git", "hash-object", "-w", "--literally", "--stdin", "-t", kind]
        return subprocess.check_output(command, input=data, cwd=repo).decode().strip()

    def tree(*rows):
        return put("tree", b"".join(f"{m} {n}\0".encode() + bytes.fromhex(i) for m, n, i in rows))

    top = tree(("100644", "SKILL.md", put("blob", manifest("s").encode())), *entries(put, tree))
    commit = hood.git("commit-tree", "-m", "x", top, cwd=repo).strip()
    hood.git("update-ref", "refs/heads/main", commit, cwd=repo)
    return repo


def test_a_hostile_repository_is_refused(hood, monkeypatch):
    def wide(put, tree):
        row = ("100644", put("blob", b""))
        for _ in range(3):
            row = ("40000", tree(*((row[0], f"d{n}", row[1]) for n in range(10))))
        return [(row[0], "wide", row[1])]

    monkeypatch.setattr(trees, "MAX_ENTRIES", 500)
    for cause, entries in {
        "a path that leaves it": lambda put, tree: [
            ("40000", "..", tree(("100644", "x", put("blob", b"x"))))
        ],
        "a link that leaves it": lambda put, _: [("120000", "l", put("blob", b"../x"))],
        "in it twice": lambda put, tree: [
            ("120000", "a", put("blob", b".")),
            ("40000", "a", tree(("100644", "x", put("blob", b"x")))),
        ],
        "too large": wide,
    }.items():
        refused(hood, crafted(hood, entries), cause)
    assert install(crafted(hood, lambda *_: [])) == ["s"]


def test_a_download_past_the_limit_is_refused(hood, monkeypatch):
    hood.repository({"SKILL.md": manifest("s"), "x": os.urandom(300_000)}, hood.base / "repo")
    monkeypatch.setattr(trees, "MAX_BYTES", 100_000)
    refused(hood, f"file://{hood.base}/repo", "too large")


def test_installing_runs_nothing(hood, monkeypatch):
    ran, repo = hood.base / "ran", hood.base / "repo"
    script = f"#!/bin/sh\necho $0 >> {ran}\n"
    hooks = ("post-checkout", "reference-transaction")
    files = {
        "SKILL.md": manifest("s", f"!`touch {ran}`"),
        "setup.py": f"open('{ran}', 'w')",
        ".gitattributes": "* filter=x export-ignore\n",
        ".gitmodules": f'[submodule "m"]\npath = m\nurl = ext::sh -c touch% {ran}\n',
    }
    hood.repository(files, repo)
    hood.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},m", cwd=repo)
    hood.git("commit", "-qm", "submodule", cwd=repo)
    write(hood.ws / "bin", dict.fromkeys(("git", "git-upload-pack", *hooks), script))
    for file in (hood.ws / "bin").iterdir():
        file.chmod(0o755)
    for key, value in {
        "core.hooksPath": f"{hood.ws}/bin",
        "filter.x.smudge": f"echo filter >> {ran}; cat",
        "submodule.recurse": "true",
    }.items():
        hood.git("config", "--global", key, value)
    hood.git("config", "uploadpack.packObjectsHook", f"{hood.ws}/bin/git", cwd=repo)
    with monkeypatch.context() as active, Registry() as registry:
        active.setenv("PATH", f"{hood.ws}/bin:{os.environ['PATH']}")
        active.setenv("GIT_DIR", str(repo / ".git"))
        plan = registry.plan_install(f"file://{repo}")
        registry.apply(plan)
    assert (ran.exists(), plan.notes) == (False, ("s: m is a submodule, and was left out",))
    assert sorted(os.listdir(load_skill("s").folder)) == sorted([*files, "m"])
    hood.git("clone", "-q", str(repo), "control")
    assert {"filter", *hooks} <= {line.split("/")[-1] for line in ran.read_text().split()}


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("ext::sh -c id", {}, "not a source"),
        ("fd::3", {}, "not a source"),
        ("--upload-pack=id:x", {}, "not a source"),
        ("ssh://-oProxyCommand=id/x", {}, "not a source"),
        ("git@-oProxyCommand=id:x", {}, "not a source"),
        ("git@example.com:-x", {}, "not a source"),
        ("git://example.com/x", {}, "not a source"),
        ("http://example.com/x.git", {}, "could be altered"),
        ("https://me:hunter2@example.com/x", {}, "^a source's URL may not hold a login, since"),
        ("https://example.com/x", {"ref": "--upload-pack=id"}, "not the name of a branch"),
        ("https://example.com/x", {"ref": "main:refs/heads/x"}, "not the name of a branch"),
        ("https://example.com/x#main:../y", {}, "leaves its source"),
        ("https://example.com/x.zip", {"ref": "main"}, "only a git repository"),
        ("owner/name", {}, "no folder or archive"),
    ],
)
def test_what_is_no_source(hood, source, options, cause):
    with pytest.raises(FumehoodError, match=cause):
        origin_of(source, **options)


@pytest.mark.parametrize(
    ("text", "location", "path", "ref"),
    [
        ("https://example.com/a/b.git#v1:x/y/", "https://example.com/a/b.git", "x/y", "v1"),
        ("https://example.com/a/b/tree/main/x/y", "https://example.com/a/b", "x/y", "main"),
        ("https://example.com/a/b/-/blob/v1/x/SKILL.md", "https://example.com/a/b", "x", "v1"),
        (" git@example.com:a/b.git\n", "git@example.com:a/b.git", "", ""),
    ],
)
def test_urls_as_people_paste_them(text, location, path, ref):
    assert origin_of(text) == Origin("git", location, path, ref)


def test_refs_of_a_repository_served_over_https(hood, net, monkeypatch):
    repo = net.files / "repo"
    hood.repository({"a/s/SKILL.md": manifest("s", "one")}, repo)
    first = hood.git("rev-parse", "HEAD", cwd=repo).strip()
    hood.git("tag", "-am", "v1", "v1", cwd=repo)
    write(repo, {"a/s/SKILL.md": manifest("s", "two")})
    for step in ("mv a b", "commit -qam two", "update-server-info"):
        hood.git(*step.split(), cwd=repo)
    monkeypatch.setenv("GIT_SSL_CAINFO", str(net.authority))
    url = f"https://localhost:{net.tls.port}/files/repo/.git"
    install(url, ref="v1", path="a")
    (entry,) = list_skills()
    assert (entry.source, entry.commit, load_skill("s").body) == (url, first, "one")
    assert update("s") == ["keep"]
    assert (update("s", ref="main"), load_skill("s").body) == (["update"], "two")
    assert (update("s", ref=first[:9]), load_skill("s").body) == (["update"], "one")
    with pytest.raises(FumehoodError, match="could not be fetched"):
        update("s", ref="nothing")
