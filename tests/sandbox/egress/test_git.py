"""Fetching and pushing from a sandbox, against a real sshd and `git http-backend`."""

import gzip
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from fumehood import Answer, learn_policy
from support import until, write
from support.git_servers import GitServers
from support.key_search import SEARCH


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with GitServers(tmp_path_factory.mktemp("git")) as servers:
        yield servers


@pytest.fixture
def servers(machine, hood, net, monkeypatch):
    """With `acme/app` and `acme/other`, and the workspace as a clone of the first."""
    monkeypatch.setenv("SSL_CERT_FILE", str(machine.authority))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    hood.git("config", "--global", "core.sshCommand", f"ssh -F {machine.ssh_config()}")
    hood.repository({"a": "a\n", "package.json": '{"name": "app", "version": "1.0.0"}'})
    shutil.rmtree(machine.root)
    for name in ("acme/app", "acme/other"):
        hood.git("clone", "-q", "--bare", "--template=", ".", machine.root / f"{name}.git")
    machine.git("acme/app", "config", "receive.advertisePushOptions", "true")
    machine.commands()
    return machine


@pytest.fixture(params=["ssh", "https"])
def remote(request, servers):
    if request.param == "ssh":
        return SimpleNamespace(url="work:", place=f"git.test:{servers.port}")
    return SimpleNamespace(url=f"{servers.https.url}/", place=servers.https.place)


def allowing(hood, place, **more):
    net = [f"FETCH {place}/acme/**", f"PUSH {place}/acme/app#refs/heads/agent/*"]
    return hood.policy({"who": "agent", "allow": {"net": net, "secret": ["ssh-key"]}, **more})


def trying(*commands):
    return "".join(f"{command} >&2 && echo yes || echo no\n" for command in commands)


def test_the_same_rules_hold_over_ssh_and_https(hood, net, servers, remote):
    url, place = remote.url, remote.place
    denied = [f"DELETE {place}/**#*", f"FETCH {place}/acme/secret", f"PUSH {place}/acme/other"]
    policy = allowing(hood, place, deny={"net": denied})
    script = f"""git clone -q --depth 1 {url}acme/app.git /tmp/c; cd /tmp/c
    head -c 2000000 /dev/urandom > big; git add big; git commit -qm big; git tag -am v1 v1
    """ + trying(
        "git push origin HEAD:refs/heads/agent/a/b",
        "git push --force origin HEAD~:refs/heads/agent/a/b",
        f"git -c protocol.version=0 fetch {url}acme/other",
        "git push origin HEAD:refs/heads/agent/c HEAD:main",
        "git push origin v1",
        "git push origin :agent/a/b",
        "git push -o merge origin HEAD:refs/heads/agent/d",
        f"git push {url}acme/other.git HEAD:refs/heads/agent/a",
        *(f"git ls-remote {url}{p}" for p in ("ACME/Secret.git/", "~/acme//secre%74/.git")),
    )
    result = net.call(script, policy=policy)
    assert result.stdout.split() == [b"yes"] * 3 + [b"no"] * 7, result.stderr
    assert servers.refs() == ["refs/heads/agent/a/b", "refs/heads/main"]
    assert servers.git("acme/app", "rev-parse", "main") == hood.git("rev-parse", "HEAD")
    assert [(d.target, d.rule.split(":")[0].split()[0]) for d in result.denials] == [
        (f"PUSH {place}/acme/app#refs/heads/main", "default"),
        (f"PUSH {place}/acme/app#refs/tags/v1", "default"),
        (f"DELETE {place}/acme/app#refs/heads/agent/a/b", str(policy)),
        (f"PUSH {place}/acme/app#option:merge", "default"),
        (f"PUSH {place}/acme/other", str(policy)),
        (f"FETCH {place}/ACME/Secret", str(policy)),
        (f"FETCH {place}/acme/secret", str(policy)),
    ]
    assert f"agent may not delete {place}/acme/app#refs/heads/agent/a/b" in result.summary()
    if url == "work:":
        assert servers.commands()[0] == "git-upload-pack 'acme/app.git' agent= version=2"
    else:
        assert ("POST", "/acme/app.git/git-receive-pack", True) in servers.https.requests


def test_a_push_is_asked_about_with_its_commits(hood, net, servers, remote):
    questions = []

    def ask(question, *_):
        questions.append(question)
        return Answer(allow="FORCED" not in str(question.context["remarks"]))

    push, long = f"git push {remote.url}acme/app HEAD:main", " ".join(map(str, range(300)))
    script = "".join(f"git commit -q --allow-empty -m 'Step {n}' -m '{long}'\n" for n in (1, 2, 3))
    conversation = net.conversation(policy=allowing(hood, remote.place), ask=ask)
    assert conversation.call(script + push).status == 0
    assert f'- "PUSH {remote.place}/acme/app#refs/heads/main"' in learn_policy("agent")
    assert conversation.call(f"git commit --amend --allow-empty -m Other; {push} --force").status
    first, second = (question.context["remarks"] for question in questions)
    *log, base = servers.git("acme/app", "log", "--abbrev=10", "--format=%h %s").splitlines()
    assert list(first[-6:]) == [
        f"It pushes to {remote.place}/acme/app:",
        f"  move refs/heads/main from {base[:10]} to {log[0][:10]}",
        *(f"    {line}" for line in log),
        "`fumehood undo` cannot take a push back.",
    ]
    assert "Other" in str(second)


def test_a_later_yes_is_for_the_commits_that_were_shown(hood, net, servers):
    place, shown = servers.https.place, hood.git("rev-parse", "HEAD").strip()
    conversation = net.conversation(policy=allowing(hood, place))
    push = f"git push {servers.https.url}/acme/app HEAD:refs/heads/new"
    (denial,) = conversation.call(push).denials
    assert hood.cli(*denial.fix.split("`")[1].split()[1:]).returncode == 0
    hood.git("commit", "-q", "--allow-empty", "-m", "Not shown")
    assert (conversation.call(push).status, servers.refs()) == (1, ["refs/heads/main"])
    hood.git("reset", "-q", shown)
    assert conversation.call(push).status == 0
    assert servers.git("acme/app", "rev-parse", "new").strip() == shown


def test_no_key_enters_and_it_serves_nothing_but_git(backend, net, servers):
    place, login = f"127.0.0.1:{servers.port}", f"{servers.user}@127.0.0.1"
    secret = servers.key.read_text().splitlines()[3]
    backend.write({"search.py": SEARCH})
    search, ssh = f"python3 search.py {secret[::-1].encode().hex()}", f"$GIT_SSH -p {servers.port}"
    write(backend.ws / "hooks", {"pre-push": f"#!/bin/sh\n{search}\n"})
    script = f"""chmod +x hooks/pre-push
    git -c core.hooksPath=hooks push -q ssh://{login}:{servers.port}/acme/app HEAD:agent/a
    """ + trying(
        f"{ssh} {login}",
        f"{ssh} {login} id",
        f"{ssh} -A {login} \"git-upload-pack 'acme/app'\"",
        f"{ssh} -oProxyCommand=true \"git-upload-pack 'acme/app'\"",
        f"{ssh} {login} \"git-upload-pack 'acme/app'; id ''\"",
        f"{ssh} {login} \"git-upload-pack '--help'\"",
        f"{ssh} {login} \"git-upload-pack 'acme/../app'\"",
        f"{ssh} {login} 'git-lfs-authenticate acme/app upload'",
        f"python3 -c \"import socket; s = socket.create_connection(('127.0.0.1', {servers.port})); "
        "s.send(b'SSH-2.0-x\\r\\n'); exit(not s.recv(9).startswith(b'SSH'))\"",
    )
    policy = allowing(backend, place)
    result = net.call(script, policy=policy)
    assert result.stdout.decode().splitlines() == ["found [] None", *["no"] * 9], result.stderr
    assert servers.commands() == ["git-receive-pack '/acme/app' agent= version=0"]
    assert result.secrets == ("ssh-key",)
    rules = [denial.rule.split(":")[0].split()[0] for denial in result.denials]
    assert rules == [*["built-in"] * 4, str(policy)]
    control = f"echo '{secret}' > /tmp/copy; COPY='{secret}' sleep 9 & sleep 0.1; {search}"
    assert "['environment', 'file', 'memory']" in backend.ok(control)


def test_the_key_has_a_verdict_of_its_own(hood, net, servers):
    place = f"127.0.0.1:{servers.port}"
    command, policy = (
        f"git ls-remote ssh://{place}/acme/app",
        hood.policy({"who": "agent", "allow": {"net": [place]}}),
    )
    result = net.call(command, policy=policy)
    assert [(d.action, d.target) for d in result.denials] == [("secret", f"ssh-key@{place}")]
    assert (result.connections, servers.commands()) == ((), [])
    assert "refs/heads/main" in net.ok(command, policy=policy, ask=lambda *_: Answer(allow=True))


def test_npm_installs_from_a_repository_over_ssh(hood, net, servers):
    place = f"127.0.0.1:{servers.port}"
    install = f"npm install --no-audit git+ssh://{servers.user}@{place}/acme/other.git"
    script = f"mkdir /tmp/p; cd /tmp/p; {install} >&2; cat node_modules/app/a"
    assert net.ok(script, policy=allowing(hood, place)) == "a\n"


def test_with_no_key_an_allowed_port_is_enough(hood, net, servers, monkeypatch, tmp_path):
    place, config = f"127.0.0.1:{servers.port}", servers.ssh_config(key=tmp_path / "none")
    hood.git("config", "--global", "--unset", "core.sshCommand")
    write(tmp_path / "bin", {"ssh": f'#!/bin/sh\nexec /usr/bin/ssh -F {config} "$@"\n'})
    (tmp_path / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    policy = hood.policy({"who": "agent", "allow": {"net": [place]}})
    result = net.call(f"git ls-remote ssh://git@{place}/acme/app.git", policy=policy)
    assert (result.denials, result.secrets, len(result.connections)) == ((), (), 1)
    assert b"Permission denied (" in result.stderr


def test_the_users_settings_are_used_and_forward_nothing(hood, net, servers, monkeypatch, tmp_path):
    locked, marker, socket = tmp_path / "locked", tmp_path / "ran", servers.folder / "agent"
    shutil.copy(servers.key, locked)
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "a passphrase", "-f", locked], check=True)
    servers.ssh_config(
        f"ForwardAgent yes\nPermitLocalCommand yes\nRemoteCommand id\nRequestTTY force\n"
        f"Host far\nHostName localhost\nPort {servers.port}\nProxyJump 127.0.0.1:{servers.port}\n"
        f"Host work\nLocalCommand touch {marker}\nRemoteForward {marker} 127.0.0.1:{servers.port}\n"
        f"Host unknown\nHostName other.test\nPort {servers.port}\n",
        key=locked,
    )
    hood.git("config", "--global", "url.work:.insteadOf", "https://forge.test/")
    hood.git("remote", "add", "origin", "https://forge.test/acme/app")
    fetches = [
        f"FETCH {host}:{servers.port}/**" for host in ("git.test", "localhost", "other.test")
    ]
    policy = hood.policy({"who": "agent", "allow": {"net": fetches, "secret": ["ssh-key"]}})
    result = net.call("git fetch; git ls-remote unknown:acme/app", policy=policy)
    assert "run `ssh-add` outside" in result.summary(), result
    assert "check it with `ssh -T unknown` outside" in result.summary()

    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            until(socket.exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
            subprocess.run(["ssh-add", "-q", servers.key], check=True)
            script = """set -e; git fetch; git ls-remote far:acme/app
            git archive --remote origin main | tar t
            git -c protocol.file.allow=never submodule add -q work:acme/other other"""
            conversation = net.conversation(policy=policy, ask=lambda *_: Answer(allow=True))
            result = conversation.call(script)
        finally:
            agent.terminate()
    assert (result.status, hood.read("other/a"), marker.exists()) == (0, "a\n", False), result
    assert {line.split()[2] for line in servers.commands()} == {"agent="}
    assert {connection.host for connection in result.connections} == {"git.test", "localhost"}


def test_the_workspace_cannot_choose_what_runs_outside(hood, net, servers, tmp_path):
    marker, policy = tmp_path / "ran", allowing(hood, f"git.test:{servers.port}")
    hood.git("config", "core.sshCommand", f"touch {marker}; false")
    command = "git -c core.sshCommand=$GIT_SSH ls-remote work:acme/app"
    assert "refs/heads/main" in net.ok(command, policy=policy)
    hood.write({"ssh_config": f'Match exec "touch {marker}"\n'})
    servers.ssh_config(f"Include {hood.ws}/ssh_*")
    assert b"that is in the workspace" in net.call(command, policy=policy).stderr
    assert not marker.exists()

    servers.ssh_config()
    public = hood.policy(
        {"who": "agent", "allow": {"net": ["FETCH *.test:*"], "secret": ["ssh-key"]}}
    )
    assert b"a private address" in net.call(command, policy=public).stderr


def test_the_users_settings_get_no_name_that_is_not_allowed(hood, net, servers, tmp_path):
    place, names = f"git.test:{servers.port}", tmp_path / "names"
    servers.ssh_config(f'Match exec "echo %n >> {names}"\n')
    urls = ("stolen.test:a", "ssh://work:9/a", "work:acme/app", f"ssh://{place}/acme/app")
    result = net.call(trying(*(f"git ls-remote {u}" for u in urls)), policy=allowing(hood, place))
    assert result.stdout.split() == [b"no", b"no", b"yes", b"yes"]
    assert names.read_text().split() == ["work", "work", "git.test", "git.test"]


def test_a_proxy_in_the_workspace_stops_only_the_hosts_that_have_one(hood, net, servers, tmp_path):
    hood.write({"proxy": f"touch {tmp_path}/ran"})
    servers.ssh_config(
        f"Host far\nHostName git.test\nPort {servers.port}\nProxyJump hop\n"
        f"Host hop\nProxyCommand sh {hood.ws}/proxy %h\n"
    )
    script = trying("git ls-remote far:acme/app", "git ls-remote work:acme/app")
    result = net.call(script, policy=allowing(hood, f"git.test:{servers.port}"))
    assert (result.stdout.split(), (tmp_path / "ran").exists()) == ([b"no", b"yes"], False)
    assert f"ssh would obey {hood.ws}/proxy" in result.summary()


def test_a_fetch_rule_lets_nothing_be_written(hood, net, servers):
    url, lfs = servers.https.url, "-H Content-Type:application/vnd.git-lfs+json"
    git, file = "-H Content-Type:application/x-git-upload-pack-request", '"content": "eA=="'
    tries = {
        f"{git} -d 0000 {url}/acme/app/git-upload-pack": 200,
        f"{git} -d '{{{file}}}' {url}/api/contents/git-upload-pack": 400,
        f"-d '0000&content=x' {url}/api/contents/git-upload-pack": 400,
        f"""{lfs} -d '{{"operation": "download", {file}}}' {url}/api/info/lfs/objects/batch""": 400,
        f"""{lfs} -d '{{"operation": "download"}}' '{url}/a/info/lfs/objects/b?/objects/batch'""": 403,
    }
    policy = hood.policy({"who": "agent", "allow": {"net": [f"FETCH {servers.https.place}/**"]}})
    script = "".join(f"curl -so /dev/null -w '%{{http_code}} ' {words}\n" for words in tries)
    assert dict(zip(tries, map(int, net.ok(script, policy=policy).split()), strict=True)) == tries


def test_the_batches_of_git_lfs_are_told_apart(hood, net, servers):
    url, place = f"{servers.https.url}/acme/other.git", servers.https.place
    script = f"""git init -q /tmp/r; cd /tmp/r; git lfs install --local; git lfs track big
    git remote add origin {url}; echo big > big; git add .; git commit -qm big
    git -c lfs.locksverify=false lfs push --all origin; rm -r .git/lfs; git lfs fetch"""
    servers.https.requests.clear()
    result = net.call(script, policy=allowing(hood, place))
    assert [denial.target for denial in result.denials] == [f"PUSH {place}/acme/other#lfs"]
    posted = [path for method, path, _ in servers.https.requests if method == "POST"]
    assert [path for path in posted if "lfs" in path] == ["/acme/other.git/info/lfs/objects/batch"]


def test_a_yes_for_the_host_is_none_for_a_push(hood, net, servers):
    place, url = servers.https.place, f"{servers.https.url}/acme/app.git"
    servers.git("acme/app", "branch", "keep")
    line = f"{hood.git('rev-parse', 'HEAD').strip()} {'0' * 40} refs/heads/keep\0report-status"
    hood.write({"body": f"{len(line) + 4:04x}{line}0000"})
    post = "curl -f -H Content-Type:application/x-git-receive-pack-request --data-binary @body"
    script = trying(
        f"git ls-remote {url}", f"git push {url} :keep", f"{post} '{url}/git-receive-pack?'"
    )
    result = net.call(
        script,
        policy=hood.policy({"who": "agent", "allow": {"net": [f"GET {place}"]}}),
        ask=lambda question, *_: Answer(allow=question.items[0].target == place),
    )
    assert result.stdout.split() == [b"yes", b"no", b"no"]
    assert "refs/heads/keep" in servers.refs()


def test_requests_that_git_would_not_send(hood, net, servers):
    place, url = servers.https.place, f"{servers.https.url}/acme/app.git"
    head = hood.git("rev-parse", "HEAD").strip()
    servers.git("acme/app", "branch", "keep")
    servers.git("acme/app", "branch", "spare")
    servers.git("acme/app", "update-server-info")

    def deleting(ref):
        line = f"{head} {'0' * 40} refs/heads/{ref}\0report-status".encode()
        return b"%04x%s0000" % (len(line) + 4, line)

    hood.write({ref: gzip.compress(deleting(ref)) for ref in ("keep", "spare")} | {"junk": "zzzz"})
    post = "-H Content-Type:application/x-git-receive-pack-request --data-binary"
    lfs = f"-H Content-Type:application/vnd.git-lfs+json {servers.https.url}/acme/other/info/lfs"
    zipped = f"-H Content-Encoding:gzip -H Expect:100-continue {post}"
    tries = {
        f"{zipped} @spare {url}/git-receive-pack": 200,
        f"--http2 {zipped} @keep {url}/git-receive-pack": 403,
        f"--http1.1 {zipped} @keep {url}//git%2dreceive-pack": 403,
        f"{zipped} @keep {url}/GIT-receive-pack": 400,
        f"{zipped} @keep '{url}/git-receive-pack;x'": 400,
        f"{zipped} @keep '{url}/git-upload-pack?service=git-receive-pack'": 400,
        f"{post} @junk {url}/git-receive-pack": 400,
        f"-T junk {url}/refs/heads/keep": 400,
        f"-X FETCH {url}": 400,
        f"{url}/HEAD": 200,
        f"{servers.https.url}/acme/other.git/objects/{head[:2]}/{head[2:]}": 403,
        f"""-d '{{"operation": "download"}}' {lfs}/objects/batch""": 403,
        f"""-d '{{"operation": "upload"}}' {lfs}/objects/batch""": 404,
        f"""-d '{{"operation": "download", "Operation": 1}}' {lfs}/objects/batch""": 400,
    }
    denied = [f"PUSH {place}/acme/app#refs/heads/keep", f"FETCH {place}/acme/other"]
    policy = hood.policy({"who": "agent", "allow": {"net": [place]}, "deny": {"net": denied}})
    script = "".join(f"curl -so /dev/null -w '%{{http_code}} ' {words}\n" for words in tries)
    script += f"GIT_SMART_HTTP=0 git ls-remote {url} >&2"
    assert dict(zip(tries, map(int, net.ok(script, policy=policy).split()), strict=True)) == tries
    assert servers.refs() == ["refs/heads/keep", "refs/heads/main"]


@pytest.mark.parametrize("version", ["HTTP/2", "HTTP/1.1"])
def test_a_push_rule_holds_over_either_version_of_http(hood, net, servers, version):
    push = (
        f"GIT_TRACE_CURL=/tmp/trace git -c http.version={version} push {servers.https.url}/acme/app"
    )
    script = trying(f"{push} HEAD:refs/heads/agent/a", f"{push} HEAD:refs/heads/other")
    script += "grep -o 'POST .* HTTP/.*' /tmp/trace | cut -d' ' -f3 | sort -u"
    result = net.call(script, policy=allowing(hood, servers.https.place))
    assert result.stdout.decode().split() == ["yes", "no", version]
    assert servers.refs() == ["refs/heads/agent/a", "refs/heads/main"]
