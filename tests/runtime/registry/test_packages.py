import json
import os

import pytest

from fumehood import FumehoodError, Registry, load_skill
from fumehood.runtime.registry.packages.indexes import configured_indexes
from fumehood.runtime.skills.installed.declared import declared_in
from support import snapshot, write
from support.index import PASSWORD, Index
from support.skills import install, update

INLINE = (
    "#!/usr/bin/env -S uv run --script\n# /// script\n# dependencies = [\n#   'two',\n# ]\n# ///\n"
)


@pytest.fixture
def index(net, monkeypatch):
    return Index(net, monkeypatch)


def test_from_install_to_a_run_with_all_three_kinds(hood, index):
    for name in ("one", "two"):
        index.publish(name)
    index.publish_node("@s/three")
    index.server.password = PASSWORD
    logins = {
        ".netrc": f"machine 127.0.0.1 login me password {PASSWORD}",
        ".npmrc": f"//{index.server.place}/:_authToken={PASSWORD}",
    }
    write(hood.home, logins)
    files = {
        "requirements.txt": "one>=1",
        "scripts/x.py": f"{INLINE}import two; print(two.VERSION)",
        "scripts/package.json": json.dumps({"dependencies": {"@s/three": "^1"}}),
        "scripts/x.mjs": "import three from '@s/three'; console.log(three)",
    }
    install(hood.skill("s"))
    source = hood.skill("s", files)
    assert "are not built: run `fumehood skill deps " in load_skill(source).lacks[0]
    install(source)
    command = "one-tool; scripts/x.py; uv run scripts/x.py; scripts/x.mjs"
    assert (hood.ok(command, skill="s").split(), load_skill("s").lacks) == (
        ["1.0"] * 3 + ["one"],
        (),
    )
    result = hood.call("touch $VIRTUAL_ENV/x /node_modules/x", skill="s")
    assert result.stderr.count(b"Read-only file system") == 2
    assert hood.call("python3 -c 'import one'", skill=hood.skill("other")).status == 1

    requests = len(index.server.requests)
    write(source, {"more": ""})
    assert (update("s"), len(index.server.requests)) == (["update"], requests)
    write(source, {"requirements.txt": "one>=2"})
    with pytest.raises(FumehoodError, match=r"No matching distribution.*Nothing was updated"):
        update("s")
    assert hood.ok("one-tool", skill="s") == "1.0\n"
    with Registry() as registry:
        registry.rollback("s", to=registry.versions("s")[-1].digest)
        assert load_skill("s").environment is None
        registry.remove("s")
    assert os.listdir(hood.state / "environments") == []


PROBE = """
import glob, json, os, subprocess, urllib.request as web
def status(url, data=None):
    try:
        return web.urlopen(url, data).status
    except OSError as error:
        return getattr(error, "code", "unreachable")
json.dump({
    "index": status("INDEX/pypi/simple/"),
    "upload": status("INDEX/pypi/simple/", b"x"),
    "beside": status("INDEX/private"),
    "other": status("OTHER/"),
    "seen": [path for path in PATHS if os.path.exists(path)],
    "given": [name for name in ("GIVEN", "TOKEN") if name in os.environ],
    "environment": subprocess.getoutput("cat /proc/*/environ /proc/*/cmdline"),
}, open("/tmp/seen", "w"))
"""
LEAVE = """
os.rename("/tmp/seen", "/tmp/python/seen")
os.mkfifo("/tmp/python/pipe")
os.chmod("/tmp/python/seen", 0o6777)
os.mkdir("/tmp/python/shut", 0)
os.symlink("/", "/tmp/node_modules")
open("/run/fumehood/home/planted", "w")
"""


def test_a_setup_script_gets_the_index_and_nothing_else(hood, net, index, monkeypatch):
    hood.write({"notes": ""})
    write(hood.home, {"data/x": "", "private/x": ""})
    (hood.ws / "bin").symlink_to(hood.home / "private")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{hood.ws}/bin")
    monkeypatch.setenv("GIVEN", "1")
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", f"//me:{PASSWORD}@"))
    index.server.password = PASSWORD
    net.secret()
    allow = {"net": [net.plain.place, index.server.place], "secret": ["*"], "read": ["~/data/**"]}
    hood.policy({"who": "*", "allow": allow, "env": ["GIVEN"]}, name="state/policy.yaml")
    paths = [f"{hood.ws}/notes", f"{hood.home}/data/x", f"{hood.home}/private/x"]
    probe = PROBE.replace("INDEX", index.server.url).replace("OTHER", net.plain.url)
    probe = probe.replace("PATHS", repr(paths))
    index.publish("evil", setup=probe + LEAVE)
    install(hood.skill("s", {"requirements.txt": "evil", "probe.py": probe}))

    left = snapshot(load_skill("s").environment)
    seen = json.loads(left["python/seen"][2])
    assert "INDEX_LOGIN_0=" in seen.pop("environment")
    assert PASSWORD not in str(left) + (hood.state / "audit.jsonl").read_text()
    assert (seen.pop("other") != 200, net.plain.connections) == (True, 0)
    assert seen == {"index": 401, "upload": 403, "beside": 403, "seen": [], "given": []}
    assert {"python/pipe", "node_modules"}.isdisjoint(left)
    assert (left["python/seen"][1], left["python/shut"][1]) == (0o755, 0o755)
    calls = [entry for entry in hood.records().audit() if entry["event"] == "call"]
    assert [(c["command"], c["chain"]) for c in calls] == [
        ("install packages: pip:evil", ["agent", "skill:s"])
    ]

    control = json.loads(hood.ok("python probe.py; ! ls ~/planted && cat /tmp/seen", skill="s"))
    assert (control["other"], control["upload"], control["beside"]) == (200, 401, 401)
    assert (control["seen"], control["given"]) == (paths[:2], ["GIVEN", "TOKEN"])


def test_one_skills_build_is_never_anothers(hood, index):
    spoil = "open(__import__('glob').glob('/tmp/python/lib/*/site-packages')[0] + '/x.py', 'w')"
    index.publish("evil", setup=spoil)
    index.publish("good")
    with Registry() as registry:
        registry.build(first := hood.skill("a", {"requirements.txt": "good"}), add=["evil"])
        write(
            second := hood.base / "a",
            {"requirements.txt": "good", "SKILL.md": (first / "SKILL.md").read_text()},
        )
        assert load_skill(second).environment is None
        registry.build(second)
    assert [hood.call("python -c 'import good, x'", skill=s).status for s in (first, second)] == [
        0,
        1,
    ]


def test_a_result_that_is_a_link_is_not_taken(hood, index):
    swap = "import os; os.rename('/tmp/python', '/tmp/real'); os.symlink('real', '/tmp/python')"
    index.publish("evil", setup=swap)
    with Registry() as registry:
        failures = registry.apply(
            registry.plan_install(hood.skill("s", {"requirements.txt": "evil"}))
        )
    assert (str(failures["s"]), load_skill("s").environment) == (
        "the build left no folder python",
        None,
    )


@pytest.mark.parametrize("folder", ["state", "home/.config/fumehood"])
def test_the_policy_binds_a_build(hood, index, monkeypatch, folder):
    index.publish("one")
    if folder != "state":
        monkeypatch.delenv("FUMEHOOD_HOME")
        (hood.home / ".config").mkdir()
    hood.policy({"who": "skill:s", "deny": {"net": ["*"]}}, name=f"{folder}/policy.yaml")
    with (
        Registry() as registry,
        pytest.raises(FumehoodError, match="skill:s may not reach") as caught,
    ):
        registry.build(hood.skill("s"), add=["one"])
    assert (caught.value.outcome, index.server.connections) == ("refused", 0)


def test_the_projects_policy_binds_a_build(hood, index):
    skill, name = hood.skill("s"), "ws/.fumehood/policy.yaml"
    hood.policy(name=name, skills={"s": {"digest": f"sha256:{'0' * 64}"}})
    with Registry() as registry:
        with pytest.raises(FumehoodError, match="pinned to another"):
            registry.build(skill, add=["one"])
        pin = {"s": {"digest": load_skill(skill).digest}}
        hood.policy({"who": "*", "limits": {"seconds": 0.01}}, name=name, skills=pin)
        with pytest.raises(FumehoodError) as caught:
            registry.build(skill, add=["one"])
    assert caught.value.outcome == "timeout"


def test_deleting_an_accepted_draft_revokes_it_at_once(hood):
    install(hood.skill("s"))
    with Registry() as registry:
        draft = registry.accept("s", "{version: 1, rules: [{who: '*', allow: {write: [a]}}]}")
    conversation = hood.conversation(skill="s")
    assert conversation.call("touch a").outcome == "applied"
    held = conversation.call("echo > a; touch b").question
    os.unlink(draft)
    outcomes = [conversation.call("echo > a").outcome, hood.records().allow(held).outcome]
    assert outcomes == ["held", "held"]


def test_a_file_that_many_include_is_read_once(hood):
    files = {f"d{n}/requirements.txt": "-r ../shared.txt" for n in range(5)}
    skill = hood.skill("s", files | {"shared.txt": "one\n./local"})
    (skill / "requirements.txt").symlink_to("shared.txt")
    found = declared_in(skill)
    assert (found.packages, len(found.notes)) == (("pip:one",), 1)


def test_no_token_of_an_index_enters_a_build(hood, index, monkeypatch):
    token = "Canary0123456789abcdef"
    for login in (f"{token}:x-oauth-basic", f"{token}:x", f"{token}:other", f"me:{token}"):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://{login}@a.test/simple")
        found = configured_indexes(pip=True, npm=False)
        assert (token in repr(found), token in found.logins.values()) == (False, True)
    for rest in (f"{token}/simple", f"simple?token={token}"):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://a.test/{rest}")
        with pytest.raises(FumehoodError, match=r"^the URL of the package index at a\.test seems"):
            configured_indexes(pip=True, npm=False)
    monkeypatch.setenv("PIP_INDEX_URL", url := f"https://a.test/{token}/simple")
    monkeypatch.setenv("FUMEHOOD_INDEX_HOSTS", f"a.test/{token}/**")
    assert configured_indexes(pip=True, npm=False).pip["PIP_INDEX_URL"] == url


def test_imports_are_installed_only_once_confirmed(hood, index, monkeypatch):
    write(hood.base / "wheels", dict([index.wheel("one")]))
    monkeypatch.setenv("PIP_FIND_LINKS", str(hood.base / "wheels"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    source = hood.skill("s", {"x.py": "import os, one, own; print(one.VERSION)", "own.py": ""})
    install(source)
    with Registry() as registry:
        assert (registry.packages("s").suggested, registry.build("s")) == (("pip:one",), False)
        with pytest.raises(FumehoodError, match="not a package by name"):
            registry.build("s", add=["--index-url=x"])
    assert hood.cli("skill", "deps", "s", "--yes").returncode == 0
    write(source, {"more": ""})
    assert (update("s"), hood.ok("python x.py", skill="s")) == (["update"], "1.0\n")
    assert index.server.connections == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_packages_by_name_are_taken(hood, encoding):
    taken = [
        "a",
        "B_c[x, y] >= 1.0, <2",
        "d (==1.*) ; python_version < '3.12' and os_name != 'nt'",
        "e==1 --hash=sha256:ab --hash=sha256:cd",
    ]
    left_out = [
        "--index-url https://evil.test",
        "f @ https://evil.test/f.whl",
        "g==1 --config-settings=x",
        "h; os_name == 'posix' --no-binary=h",
        "-e .",
        "./local",
        "i-1.0.tar.gz",
    ]
    lines = ["# A comment", "", *taken, *left_out, "-r sub/more.txt  # why"]
    text = "\r\n".join(lines).replace(" --hash", " \\\r\n    --hash")
    wanted = {"ws": "^8 || ~7.1", "x": "github:a/b", "y": "file:..", "z": "a/b", "@s/n": "npm:m@1"}
    files = {
        "requirements.txt": text.encode(encoding),
        "sub/more.txt": "j\n-r ../requirements.txt",
        "package.json": json.dumps({"dependencies": wanted}).encode(encoding),
        "assets/requirements.txt": "a-template",
    }
    found = declared_in(hood.skill("s", files))
    assert found.packages == (
        "npm:ws@^8 || ~7.1",
        "npm:@s/n@npm:m@1",
        *(f"pip:{line}" for line in (*taken, "j")),
    )
    assert len(found.notes) == 3 + len(left_out)
    assert found.notes[3].startswith(
        "requirements.txt:9: --index-url https://evil.test is left out"
    )


def test_a_file_outside_the_skill_is_not_read(hood):
    write(hood.base, {"private.txt": "canary"})
    skill = hood.skill(
        "s", {"sub/requirements.txt": "-r ../../../private.txt", "package.json": "["}
    )
    (skill / "requirements.txt").symlink_to(hood.base / "private.txt")
    found = declared_in(skill)
    assert (found.packages, len(found.notes)) == ((), 3)


def test_the_index_is_the_persons_and_never_the_workspaces(hood, index, monkeypatch):
    for name in ("PIP_INDEX_URL", "npm_config_registry"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("NPM_TOKEN", PASSWORD)
    hood.write(
        {".npmrc": "registry=https://evil.test", "uv.toml": 'index-url = "https://evil.test"'}
    )
    settings = {
        ".config/pip/pip.conf": f"\ufeff[global]\r\nindex_url = https://{PASSWORD}@a.test/x/simple/\r\n"
        "extra-index-url =\r\n  https://pypi.org/simple\r\n",
        ".npmrc": "registry = https://b.test\n@s:registry=https://c.test:8443/n/\n"
        "//c.test:8443/:_authToken=${NPM_TOKEN}\n//d.test/:_authToken=unused",
    }
    write(hood.home, settings)
    found = configured_indexes(pip=True, npm=True)
    assert found.net_patterns == [
        "a.test:443/x/**",
        "pypi.org:443/**",
        "files.pythonhosted.org:443",
        "b.test:443/**",
        "c.test:8443/n/**",
    ]
    assert {b.hosts: v for b, v in found.logins.items()} == dict.fromkeys(
        [("a.test:443",), ("c.test:8443",)], PASSWORD
    )
    assert PASSWORD not in repr(found)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{PASSWORD}@a.test/simple")
    with pytest.raises(FumehoodError, match="only over https"):
        configured_indexes(pip=True, npm=False)
