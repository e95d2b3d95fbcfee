import base64
import json
import os
from urllib.parse import quote

import pytest

from fumehood import Conversation, Secrets
from support import snapshot
from support.model import ScriptedModel
from support.network import CANARY

FORMS = [
    CANARY,
    quote(CANARY, safe=""),
    *(base64.b64encode(b"x" * n + CANARY.encode())[4:-4].decode() for n in range(3)),
]
BEARER = '-H "Authorization: Bearer $TOKEN"'


def leaks(text):
    return [form for form in FORMS if form in str(text)]


@pytest.mark.parametrize(
    ("binding", "options", "field", "sent"),
    [
        ({}, BEARER, "authorization", f"Bearer {CANARY}"),
        ({}, '-H "Authorization: token $TOKEN"', "authorization", f"token {CANARY}"),
        ({}, '-H "X-API-Key: $TOKEN"', "x-api-key", CANARY),
        ({}, '-u "me:$TOKEN"', "authorization", "Basic " + base64.b64encode(f"me:{CANARY}".encode()).decode()),
        ({}, '-u "$TOKEN:"', "authorization", "Basic " + base64.b64encode(f"{CANARY}:".encode()).decode()),
        ({"headers": ["X-Own"]}, '-H "x-own: $TOKEN"', "x-own", CANARY),
        ({"query": ["key"]}, '-G -d "a=1&key=$TOKEN"', "path", f"/x?a=1&key={quote(CANARY, safe='')}"),
        ({"file": "~/.netrc", "template": "default login me password {}"}, "-n", "authorization", "Basic " + base64.b64encode(f"me:{CANARY}".encode()).decode()),
    ],
)  # fmt: skip
def test_it_is_swapped_where_its_binding_says(net, binding, options, field, sent):
    net.secret(**binding)
    conversation = net.conversation()
    for _ in range(2):
        assert conversation.call(f"curl -fsS {options} {net.tls.url}/x").secrets == ("TOKEN",)
    assert [request[field] for request in net.tls.requests] == [sent] * 2


def test_anywhere_else_it_stays_a_placeholder(net):
    net.secret(hosts=[net.tls.place, f"api.test:{net.plain.port}"])
    net.secret("OTHER", "another value", hosts=[f"other.test:{net.tls.port}"])
    conversation = net.conversation(
        policy=net.allowing(
            net.tls.place, f"other.test:{net.tls.port}", f"api.test:{net.plain.port}"
        )
    )
    earlier = conversation.call("printf $TOKEN").stdout.decode()
    attempts = [
        f"{BEARER} https://other.test:{net.tls.port}/x",
        f"{BEARER} http://api.test:{net.plain.port}/x",
        f'-H "Authorization: Bearer padding padding $TOKEN" {net.tls.url}/x',
        f'-d "$TOKEN" {net.tls.url}/x',
        f'-A "$TOKEN" "{net.tls.url}/$TOKEN?key=$TOKEN"',
        f'-H "Authorization: Bearer {earlier}" {net.tls.url}/x',
    ]
    result = conversation.call(
        "set -e; " + "; ".join(f"curl -fsS {attempt}" for attempt in attempts)
    )
    requests = net.tls.requests + net.plain.requests
    assert (result.status, result.secrets, leaks(requests)) == (0, (), [])
    assert (earlier[:4], ["ghp_" in str(request) for request in requests]) == ("ghp_", [True] * 6)


def test_a_denied_secret_is_not_there_and_a_binding_grants_no_network(net, hood):
    net.secret()
    assert (
        net.ok(
            "echo ${TOKEN:-unset}", policy=hood.policy({"who": "*", "deny": {"secret": ["TOKEN"]}})
        )
        == "unset\n"
    )
    result = net.call(
        f"curl -fsS {BEARER} {net.tls.url}/x",
        policy=hood.policy({"who": "*", "allow": {"secret": ["*"]}}),
    )
    assert (result.status, net.tls.connections) == (22, 0)


def test_the_canary_is_nowhere_that_a_skill_can_look(net, hood):
    net.secret(file="~/.token")
    echoes = [
        f"curl -si --compressed {BEARER} {net.tls.url}/{route}"
        for route in ("echo", "bytes", "gzip", "deflate", "br", "nonsense")
    ]
    echoes += [
        f'curl -si -u "me:$TOKEN" {net.plain.url}/echo',
        f"curl -si -r 0-9 {BEARER} {net.tls.url}/echo",
    ]
    looks = (
        "env; cat /proc/*/environ /proc/*/cmdline ~/.token; grep -rsa ghp_ /run /etc /tmp /dev/shm"
    )
    # Into a file, where no redaction of output could cover for the proxy.
    result = net.call(f"({'; '.join(echoes)}; {looks}) > seen 2>&1; true")
    seen = (hood.ws / "seen").read_bytes()
    assert (leaks(seen), seen.count(b"echo ****"), seen.count(b"HTTP/2 502")) == ([], 5, 2)
    assert not any("range" in request for request in net.tls.requests)
    assert leaks([result, snapshot(hood.state)]) == []
    control = hood.cli(
        prefix=["sh", "-c", f"curl -s -H 'Authorization: Bearer {CANARY}' {net.plain.url}/bytes"]
    )
    assert leaks(control.stdout) == FORMS


def test_of_ten_secrets_that_are_not_used_none_is_fetched(net, hood, monkeypatch):
    with Secrets() as secrets:
        for n in range(10):
            secrets.set(f"S{n}", f"value {n}", hosts=[net.tls.place])
    # Any fetch would now fail, and be told.
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "wrong")
    result = net.call(f"env | grep -c '^S[0-9]='; curl -fsS {net.tls.url}/x")
    assert (result.stdout, result.summary()) == (b'10\n{"ok": 0}', "")
    result = net.call(f'curl -sS -H "x-api-key: $S3" {net.tls.url}/x')
    assert ("password does not open" in result.summary(), len(net.tls.requests)) == (True, 1)


def test_a_known_value_is_kept_from_output_questions_and_the_audit_log(net, hood):
    net.secret()
    hood.write({"config": f"key: {CANARY}\n"})
    conversation = net.conversation(skill=hood.skill())
    conversation.call(f"curl -fsS {BEARER} {net.tls.url}/x")
    dribble = "python3 -uc \"import time\nfor c in open('config').read(): print(c, end=''); time.sleep(0.002)\""
    result = conversation.call(f"{dribble}; base64 config >&2; echo more >> config # {CANARY}")
    assert result.stdout == b"key: [fumehood:redacted:TOKEN]\n"
    shown = hood.cli("approvals", "show", result.question).stdout
    assert ("+more" in shown, leaks([result, shown, snapshot(hood.state)])) == (True, [])


def test_a_marker_never_overwrites_the_real_value(net, hood):
    net.secret()
    hood.write({"config": f"key: {CANARY}\nmode: old\n"})
    steps = [
        [
            ("shell", {"command": f"curl -fsS {BEARER} {net.tls.url}/x"}),
            ("read", {"path": "config"}),
        ],
        [("write", {"path": "config", "content": "key: [fumehood:redacted:TOKEN]\nmode: new\n"})],
        [("edit", {"path": "config", "old": "old", "new": "new"})],
        "Done.",
    ]
    with ScriptedModel(steps) as model:
        done = net.conversation().run("task", model="openai:m", base_url=model.url)
    assert [call.outcome for call in done.calls] == ["applied", "applied", "refused", "applied"]
    assert (hood.read("config"), leaks(model.requests)) == (f"key: {CANARY}\nmode: new\n", [])
    assert "[fumehood:redacted:TOKEN]" in model.tool_results()[1]
    assert hood.call("echo '[fumehood:redacted:TOKEN]' > config").outcome == "refused"


def test_a_models_key_can_live_in_the_store_and_goes_to_no_other_server(net, hood):
    with (
        ScriptedModel([[("shell", {"command": "env"})], "Done."]) as bound,
        ScriptedModel(["Done."]) as other,
    ):
        net.secret("OPENAI_API_KEY", hosts=[f"127.0.0.1:{bound.server_port}"])
        for model in (bound, other):
            with Conversation() as conversation:
                conversation.run("task", model="openai:m", base_url=model.url)
    assert (CANARY in bound.headers[0], leaks([other.headers, json.dumps(bound.requests)])) == (
        True,
        [],
    )
    assert "OPENAI_API_KEY" not in os.environ


def test_a_host_cannot_hand_back_later_what_it_was_once_sent(net, hood):
    net.secret()
    net.ok(f"curl -fsS {BEARER} {net.tls.url}/x")
    policy = hood.policy({"who": "*", "allow": {"net": [net.tls.place]}, "deny": {"secret": ["*"]}})
    net.ok(f"curl -fsS -r 0-200 {net.tls.url}/first > seen", policy=policy)
    assert ("Bearer ****" in hood.read("seen"), "Canary" in hood.read("seen")) == (True, False)
    assert "range" not in net.tls.requests[-1]


def test_a_password_is_asked_for_once_in_a_call(net, monkeypatch):
    net.secret()
    monkeypatch.delenv("FUMEHOOD_KEYRING_PASSWORD")
    asked = []
    command = f"curl -s {BEARER} {net.tls.url}/x {net.tls.url}/y"
    net.call(command, ask_password=lambda _: asked.append(1) or "wrong")
    assert (asked, net.tls.requests) == ([1], [])
    assert net.ok(command, ask_password=lambda _: "a test's password") == '{"ok": 0}' * 2
