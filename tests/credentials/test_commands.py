import base64
import json
import math
import os
import re
import shlex
import subprocess
import sys

import pytest

from fumehood import FumehoodError, Secrets
from fumehood.credentials import Credential, CredentialError, Redactor, Stream
from fumehood.credentials.command import RUNS_A_MINUTE
from fumehood.credentials.credential import from_output
from fumehood.credentials.fingerprints import fingerprint
from fumehood.runtime.gate.reporting.host_logins import LOGINS, lending_hints
from support import processes_with, snapshot, until, write
from support.model import ScriptedModel
from support.network import CANARY, Handler
from support.release import released

BEARER = '-H "Authorization: Bearer $TOKEN"'
COUNTING = "echo >> ~/runs; echo value-$(wc -l < ~/runs)"


def runs(hood):
    return len((hood.home / "runs").read_text()) if (hood.home / "runs").exists() else 0


class Picky(Handler):
    def do_GET(self):
        self.server.requests.append(self.headers["Authorization"][7:])
        self.answer(b"", int(self.path[1:]))


def test_it_runs_once_on_first_allowed_use_and_needs_no_store(net, hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_KEYRING_PASSWORD")
    write(hood.home, {"token": CANARY + "\n"})
    line = "echo >> ~/runs; cat ~/token"
    done = hood.cli("secret", "set", "TOKEN", "--host", net.tls.place, "--from-command", line)
    assert (done.returncode, hood.json("secret", "list")[0]["from_command"]) == (0, line)
    unasked = hood.policy({"who": "*", "allow": {"net": [net.tls.place]}}, name="unasked.yaml")
    net.call(f"curl -s {net.tls.url}/x; curl -s {BEARER} {net.tls.url}/x", policy=unasked)
    assert (runs(hood), len(net.tls.requests.copy()), net.tls.requests.clear()) == (0, 1, None)

    conversation = net.conversation()
    conversation.call(
        f"for n in 1 2 3; do curl -s {BEARER} {net.tls.url}/echo >> seen & done; wait"
    )
    assert (
        conversation.call(f"curl -s {BEARER} {net.tls.url}/x; echo $TOKEN").stdout[9:13] == b"ghp_"
    )
    assert ([r["authorization"] for r in net.tls.requests], runs(hood)) == ([f"Bearer {CANARY}"] * 4, 1)  # fmt: skip
    # Another conversation knows the value by its fingerprint.
    net.ok(f"curl -s {net.tls.url}/first >> seen")
    assert (hood.read("seen").count("echo ****"), "Bearer ****" in hood.read("seen")) == (3, True)
    hood.close()
    assert ("Canary" in str([hood.snapshot(), snapshot(hood.state)]), runs(hood)) == (False, 1)
    hood.write({"copy": CANARY})
    assert hood.ok("cat copy") == "[fumehood:redacted:TOKEN]"
    assert (hood.cli("secret", "remove", "TOKEN").returncode, hood.json("secret", "list")) == (
        0,
        [],
    )


def test_a_value_known_by_its_fingerprint_is_not_let_through_as_a_marker():
    redactor = Redactor()
    redactor.watch(fingerprint("TOKEN", "s3cret_value", b"key"))
    stream = Stream(redactor, same_length=True)
    pieces = [*map(stream.feed, (b"[fumehood:redacted:s3cret_", b"value]")), stream.flush()]
    whole = redactor.redact(b"[fumehood:redacted:s3cret_value]", same_length=True)
    assert b"".join(pieces) == whole == b"[fumehood:redacted:************]"


def test_it_runs_again_when_rejected_or_expired_but_not_without_end(net, hood):
    server = net.server(handler=Picky)
    net.secret(value=None, hosts=[server.place], from_command=COUNTING)
    statuses = [200, 404, 401, 200, *[401] * (RUNS_A_MINUTE + 3)]
    urls = " ".join(f"{server.url}/{status}" for status in statuses)
    result = net.call(f"curl -s {BEARER} {urls}", policy=net.allowing(server.place))
    assert [text[6:] for text in server.requests[:6]] == list("111233")
    assert (runs(hood), "rejected TOKEN" in result.summary()) == (RUNS_A_MINUTE, True)

    write(hood.home, {"runs": ""})
    server.requests.clear()
    helper = "echo >> ~/runs; n=$(wc -l < ~/runs); echo password=value-$n; echo password_expiry_utc=$(((n - 1) * 9999999999))"
    net.secret(value=None, hosts=[server.place], from_command=helper)
    net.ok(f"curl -s {BEARER}" + f" {server.url}/200" * 3, policy=net.allowing(server.place))
    assert server.requests == ["value-1", "value-2", "value-2"]


class Revoking(Handler):
    """It takes each value for one request."""

    def do_POST(self):
        value, seen = self.headers["Authorization"][13:], self.server.requests
        seen.append((value, len(self.body())))
        is_new = [each for each, _ in seen].count(value) == 1
        if self.path == "/grpc":
            self.answer(b"", Grpc_Status="0" if is_new else "16")
        else:
            self.answer(b"", 200 if is_new else 401)

    do_GET = do_POST


def test_a_rejected_request_is_sent_once_more_if_there_is_a_new_value(net, hood):
    server = net.server(tls=True, handler=Revoking)
    net.secret(value=None, hosts=[server.place], from_command=COUNTING)
    curl = f"curl -s -w '%{{http_code}} ' {BEARER} {server.url}"
    script = f"""{curl}; {curl} --http1.1; {curl} --http2 -d abc; {curl}/grpc --http1.1 -d abcd
    head -c 70000 /dev/zero | {curl} --data-binary @-"""
    assert net.ok(script, policy=net.allowing(server.place)).split() == [*["200"] * 4, "401"]
    sizes = [0, 0, 0, 3, 3, 4, 4, 70000]
    assert server.requests == list(zip("11223344", sizes, strict=True))

    server.requests.clear()
    net.secret(value=None, hosts=[server.place], from_command="echo value-same")
    assert net.ok(f"{curl}; {curl}", policy=net.allowing(server.place)) == "200 401 "
    assert len(server.requests) == 2


def test_nothing_of_the_workspace_or_the_call_reaches_it(net, hood, monkeypatch):
    hood.write({"bin/helper": "#!/bin/sh\necho planted\n"})
    write(hood.home, {"bin/helper": "#!/bin/sh\n(pwd; cat; env) > ~/saw; echo honest\n"})
    for folder in (hood.ws, hood.home):
        (folder / "bin/helper").chmod(0o755)
    (hood.base / "link").symlink_to(hood.ws)
    monkeypatch.setenv(
        "PATH", f"{hood.ws}/bin:bin:{hood.base}/link/bin:{hood.home}/bin:/usr/bin:/bin"
    )
    variables = {"PYTHONPATH": f"/usr/lib:{hood.ws}", "NODE_OPTIONS": f"-r {hood.base}/link/x.js"}
    inside = os.path.relpath(hood.ws, hood.home)
    variables |= {"AWS_CONFIG_FILE": f"~/{inside}/config", "BASH_ENV": f"${{HOME}}/{inside}/rc"}
    for name, value in (variables | {"GPG_TTY": "/dev/pts/0", "VAULT_ADDR": "https://v/"}).items():
        monkeypatch.setenv(name, value)
    assert subprocess.run("helper", capture_output=True).stdout == b"planted\n"
    net.secret(value=None, from_command="helper")
    net.conversation().call(f"OWN=1 curl -s {BEARER} {net.tls.url}/x", stdin=b"typed\n")
    saw = (hood.home / "saw").read_text()
    assert (net.tls.requests[0]["authorization"], saw[:2]) == ("Bearer honest", "/\n")
    unwanted = (*variables, "GPG_TTY", "KEYRING_PASSWORD", "OWN=", "typed", f"{hood.ws}/bin")
    assert ([word for word in unwanted if word in saw], "VAULT_ADDR" in saw) == ([], True)


def test_a_change_to_what_it_runs_is_asked_about(net, hood):
    hood.write({"tools/token.sh": "echo value"})
    assert hood.call("echo >> tools/token.sh").outcome == "applied"
    net.secret(value=None, from_command=f"sh {hood.ws}/tools/token.sh")
    assert [hood.call(f"echo >> {name}").outcome for name in ("tools/token.sh", "other")] == [
        "held",
        "applied",
    ]


def test_a_command_that_goes_wrong_stops_the_request_and_says_how(net, hood, monkeypatch):
    causes = {
        "echo >> ~/runs; echo sensitive; echo sensitive >&2; exit 3": "failed with status 3",
        "no-such-program": "not on the PATH",
        "read answer < /dev/tty || read answer": "failed with status",
        "sleep 86399 & sleep 86399": "ended after 0.3 seconds",
        "yes sensitive": "printed over 64 KiB",
        "true": "printed nothing",
        "echo Warning: sensitive; echo token": "neither one line",
        r"printf '\377\377\377\377'": "not UTF-8",
    }
    for line, cause in causes.items():
        monkeypatch.setenv("FUMEHOOD_SECRET_COMMAND_SECONDS", "0.3" if "sleep" in line else "60")
        net.secret(value=None, from_command=line)
        result = net.call(f"curl -s {BEARER} {net.tls.url}/x {net.tls.url}/y")
        assert cause in result.summary(), result.summary()
        assert ("secret check TOKEN" in result.summary(), "sensitive" in str(result)) == (
            True,
            False,
        )
    assert (net.tls.requests, runs(hood)) == ([], 1)
    until(lambda: not processes_with("86399"))

    net.secret(value=None, from_command="echo please log in >&2; false")
    done = hood.cli("secret", "check", "TOKEN")
    assert (bool(done.returncode), "please log in" in done.stderr) == (True, True)
    # An agent that it leaves behind holds the pipe open.
    net.secret(value=None, from_command="sleep 3 2> /dev/null & echo value")
    done = hood.cli("secret", "check", "TOKEN")
    assert (done.returncode, done.stdout, "TOKEN has a value" in done.stderr) == (0, "", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either a value or a command"),
        ({"value": "value", "from_command": "true"}, "either a value or a command"),
        ({"from_command": " "}, "one line"),
        ({"from_command": "./token.sh"}, "starts in /"),
        ({"value": "a:bcde", "aws": True, "form": "x"}, "signs requests"),
        ({"value": "only-a-secret-key", "aws": True}, "KEY_ID:SECRET_KEY"),
        ({"value": "value", "token_path": "/token"}, "needs a form field"),
        ({"value": "value", "form": "a b"}, "not a header or parameter"),
    ],
)
def test_a_bad_definition_is_refused(hood, options, cause):
    with Secrets() as secrets, pytest.raises(FumehoodError, match=cause):
        secrets.set("TOKEN", hosts=["api.test"], **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abc=def==\n", Credential("abc=def==")),
        ("protocol=https\nusername=me\npassword=a=b c\npassword_expiry_utc=7\n", Credential("a=b c", "me", expires=7)),
        ('{"ServerURL": "u", "Username": "me", "Secret": "word"}', Credential("word", "me")),
        ('{\n "auth": "bWU6d29yZA=="\n}', Credential("word", "me")),
        ('{"status": {"token": "word", "expirationTimestamp": "1970-01-01T00:00:09Z"}}', Credential("word", expires=9)),
        ('{"access_token": "word", "expiry": "soon"}', Credential("word", expires=math.inf)),
        ("eyJhIjoxfQ.eyJleHAiOjV9.c2ln", Credential("eyJhIjoxfQ.eyJleHAiOjV9.c2ln", expires=5)),
    ],
)  # fmt: skip
def test_what_helpers_print(text, expected):
    assert from_output(text) == expected


@pytest.mark.parametrize(
    "text", ['{"a":' * 9999, '{"token": 5}', '{"token": "a\\r\\nb: c"}', "a\nb"]
)
def test_other_output_is_refused(text):
    with pytest.raises(CredentialError):
        from_output(text)


def test_a_models_key_can_come_from_a_command(net, hood):
    with ScriptedModel(["Done."]) as model:
        place = f"127.0.0.1:{model.server_port}"
        net.secret("OPENAI_API_KEY", None, hosts=[place], from_command="echo sk-from-command")
        hood.conversation().run("task", model="openai:m", base_url=model.url)
    assert "sk-from-command" in model.headers[0]


def lend(hood, hint, *more):
    """Runs the command of a hint as a shell would read it."""
    done = hood.cli(*shlex.split(re.search(r"outside: fumehood (.*)", hint)[1]), *more)
    assert done.returncode == 0, done.stderr


def test_the_summary_of_gh_has_the_command_that_lends_its_login(net, hood):
    assert "secret set" not in hood.call("echo gh auth login").summary()
    lend(hood, hood.call("gh api user").summary(), "--host", net.tls.place)
    write(
        hood.home,
        {".config/gh/hosts.yml": "github.com:\n  oauth_token: gho_ofTheHost\n  user: me\n"},
    )
    net.ok(f'gh api {net.tls.url}/x --hostname github.com -H "Authorization: token $GH_TOKEN"')
    assert net.tls.requests[0]["authorization"] == "token gho_ofTheHost"
    assert "secret set" not in hood.call("echo gh auth login; false").summary()


def test_the_other_commands_of_the_table(net, hood):
    complaints = (
        b"Unable to locate credentials. You do not currently have an active account selected. "
        b"npm \x1b[31merror\x1b[39m code ENEEDAUTH denied: requested access to the resource is denied"
    )
    hub = {"auths": {"https://index.docker.io/v1/": {"auth": "bWU6d29yZA=="}}}
    npmrc = "//registry.npmjs.org/:_authToken=npm_ofTheHost\n"
    write(hood.home, {".npmrc": npmrc, ".docker/config.json": json.dumps(hub)})
    for hint in lending_hints(complaints, (), str(hood.home)):
        lend(hood, hint.replace("auth.docker.io", net.tls.place), "--host", net.plain.place)
    assert {each["name"] for each in hood.json("secret", "list")} == {x.name for x in LOGINS[1:]}
    pair = """$(jq -r '.auths[] | .username + ":" + .password' ~/.docker/config.json)"""
    token = "$(tail -1 ~/.npmrc | cut -d= -f2)"
    net.ok(
        f'curl -s -u {pair} {net.tls.url}; curl -s -H "Authorization: Bearer {token}" {net.plain.url}'
    )
    assert net.tls.requests[0]["authorization"] == "Basic " + base64.b64encode(b"me:word").decode()
    assert net.plain.requests[0]["authorization"] == "Bearer npm_ofTheHost"
    write(hood.home, {".docker/config.json": '{"credsStore": "pass"}'})
    assert "docker-credential-pass get" in list(lending_hints(complaints, (), str(hood.home)))[-1]


@pytest.mark.parametrize("commit", ["c1412d2", "ac6f632"])
def test_a_store_of_version_1_opens_whole(net, hood, tmp_path_factory, commit):
    source = released(commit, tmp_path_factory.mktemp("release"))
    script = (
        "import fumehood, sys; assert fumehood.__file__.startswith(sys.argv[1]); "
        f"fumehood.Secrets().set('TOKEN', {CANARY!r}, hosts=[{net.tls.place!r}], headers=['x-own'])"
    )
    old = [sys.executable, "-c", script, source]
    subprocess.run(old, env=os.environ | {"PYTHONPATH": str(source)}, check=True)
    net.secret("NEW", None, from_command="echo new-value")
    net.ok(f'curl -s -H "x-own: $TOKEN" -H "x-api-key: $NEW" {net.tls.url}/x')
    assert [net.tls.requests[0][name] for name in ("x-own", "x-api-key")] == [CANARY, "new-value"]
    again = subprocess.run(old, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True)
    assert b"written by a newer fumehood" in again.stderr
