"""A second approver sees the exact request, a yes is good for it alone, and the log names them."""

import socketserver
import threading

import pytest

from fumehood import explain
from fumehood.runtime.gate.approval import answerer
from support.network import CANARY
from support.workflows import flow, opened


@pytest.fixture
def as_bob(hood, monkeypatch):
    """Shows the one waiting question, and allows it under another login."""

    def allow(**how):
        (question,) = hood.records().questions()
        shown = "\n".join(text for _, text in hood.records().question_diff(question.id))
        with monkeypatch.context() as patch:
            patch.setattr(answerer, "_login", lambda: "bob")
            hood.records().allow(question.id, **how)
        return [item.target for item in question.items], shown

    return allow


def deny_all(hood):
    for question in (questions := hood.records().questions()):
        hood.records().deny(question.id)
    return [item.target for question in questions for item in question.items]


def another(hood, *places, **ask):
    allowed = {
        "who": "*",
        "allow": {"net": ["api.test:*", "127.0.0.1:*", *places], "secret": ["*"]},
    }
    return hood.policy(allowed, {"who": "*", "ask": ask, "approver": "other"})


@pytest.mark.parametrize("action", ["secret", "net"])
def test_a_yes_is_for_one_host_method_path_and_query(hood, net, as_bob, backend, action):
    if action == "secret":
        net.secret(headers=["authorization"], query=["key"])
    asked = {"secret": ["TOKEN"], "net": [net.tls.place, net.plain.place]}[action]
    conversation = net.conversation(policy=another(hood, net.plain.place, **{action: asked}))
    send = (
        'send() { curl -s -X $1 -H "Authorization: Bearer $TOKEN" -b id=COOKIE "$2&key=$TOKEN"; }'
    )
    wanted = f"send POST {net.tls.url}/pay?n=1"
    others = [wanted.replace(*pair) for pair in [("POST", "DELETE"), ("pay", "pay/x"), ("=1", "=2"), (net.tls.url, net.plain.url)]]  # fmt: skip

    def script(*lines):
        hood.write({"job.sh": "\n".join([send, *lines])})
        conversation.call("bash job.sh")

    script(wanted)
    targets, shown = as_bob()
    request = f"POST {net.tls.place}/pay?n=1&key="
    assert targets == [f"TOKEN in {request}${{TOKEN}}" if action == "secret" else request]
    assert (request in shown, "user-agent: curl" in shown) == (True, True)
    assert ("COOKIE" in shown, CANARY in shown) == (False, False)
    script(*others, wanted, others[0])
    assert [(r["method"], r["path"].partition("&")[0]) for r in net.tls.requests] == [
        ("POST", "/pay?n=1")
    ]
    assert (len(deny_all(hood)), net.plain.requests) == (4, [])
    script(wanted)
    assert len(net.tls.requests) == 1


def test_a_yes_is_for_the_body_that_was_shown(hood, net, as_bob):
    net.secret()
    conversation = net.conversation(policy=another(hood, secret=["*@api.test"]))
    curl = f'curl -s -H "Authorization: Bearer $TOKEN" {net.tls.url}/pay --data-binary @body'

    def send(body, *headers):
        hood.write({"body": body, "headers": "\n".join(headers)})
        conversation.call(f"{curl} -H @headers")
        return [request["body"] for request in net.tls.requests]

    send("amount=1\xe9")
    assert "The body:\n  amount=1\xe9" in as_bob()[1]
    assert send("amount=9\xe9") == send("amount=1\xe9", "Transfer-Encoding: chunked") == []
    assert ["with any body" in target for target in deny_all(hood)] == [False, True]
    assert send("amount=1\xe9", "Expect: 100-continue") == ["amount=1\xc3\xa9"]
    send(long := "x" * 100_000)
    as_bob()
    assert send(long)[1:] == [long]


def test_what_is_not_http_is_asked_about_as_a_whole_connection(hood, net, as_bob):
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(self.rfile.readline().upper())

    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        port = server.server_address[1]
        conversation = net.conversation(policy=another(hood, net=[f"127.0.0.1:{port}"]))
        talk = f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo hello there >&3; head -1 <&3"
        assert b"HELLO" not in conversation.call(talk).stdout
        assert as_bob()[0] == [f"127.0.0.1:{port}, with all that is sent on the connection"]
        assert conversation.call(talk).stdout == b"HELLO THERE\n"
        server.shutdown()


def test_a_rule_for_a_host_catches_a_secret_under_any_name(hood, net):
    net.secret("RENAMED")
    allowed = {"who": "*", "allow": {"net": [net.tls.place, net.plain.place], "secret": ["*"]}}
    send = 'curl -s -H "Authorization: Bearer $RENAMED"'
    both = f"{send} {net.tls.url} {net.plain.url}"
    for effect, outcome in [("deny", "change"), ("ask", "approvals allow")]:
        policy = hood.policy(allowed, {"who": "*", effect: {"secret": ["*@api.test"]}})
        assert str(explain("agent", "secret", "RENAMED", policy=policy).verdict) == effect
        (denial,) = net.call(both, policy=policy).denials
        assert (denial.target, outcome in denial.fix) == (f"RENAMED@{net.tls.place}", True)
    assert (len(net.tls.requests), len(net.plain.requests)) == (0, 2)
    hood.records().allow(hood.records().questions()[0].id, always=True)
    assert [str(g.scope) for g in hood.records().grants()] == [f"secret RENAMED@{net.tls.place}"]
    net.ok(both, policy=policy)
    assert net.tls.requests[0]["authorization"] == f"Bearer {CANARY}"


def test_a_yes_to_a_command_is_for_the_input_that_was_shown(hood, as_bob):
    policy = another(hood, run=["sort"])

    def sort(text):
        return hood.cli("exec", "--policy", policy, "--", "sort", input=text)

    assert sort("b\na\n").returncode == 77
    assert as_bob()[1] == "sort\n+b\n+a"
    assert (sort("other\n").returncode, sort("b\na\n").stdout) == (77, "a\nb\n")
    assert "has to see this command's input" in sort("x" * (2 << 20)).stderr


def test_a_workflows_question_shows_what_a_yes_lets_run(hood, as_bob):
    steps = {"id": "ok", "approve": "Only a typo?"}, {"id": "go", "run": "echo DEPLOY"}
    file = flow(hood, *steps, inputs={"stage": {"default": "test"}})
    opened(hood).run(file, inputs={"stage": "PRODUCTION"}, policy=another(hood, tool=["approve"]))
    shown = as_bob()[1]
    assert all(text in shown for text in ("Only a typo?", "echo DEPLOY", "PRODUCTION"))


def test_the_log_names_the_login_for_answers_grants_and_their_end(hood, monkeypatch):
    policy = hood.policy({"who": "*", "ask": {"run": ["touch"]}})
    first, _ = (hood.call(f"touch {name}", policy=policy).question for name in "ab")
    records, account = hood.records(), answerer.user_name()
    monkeypatch.setenv("SUDO_USER", "mallory")
    monkeypatch.setattr(answerer, "_login", lambda: "bob")
    records.allow(first, always=True)
    monkeypatch.setattr(answerer, "_login", lambda: "")
    records.forget(records.grants()[0].id)
    keys = ("event", "by", "account", "on_behalf_of", "grant_of")
    assert [tuple(map(e.get, keys)) for e in records.audit() if "by" in e] == [
        ("answer", "bob", account, "", None),
        ("grant", "bob", account, "", None),
        ("answer", "bob", account, "", first),
        ("forget", account, account, "mallory", None),
    ]


@pytest.mark.parametrize(("action", "has_prompt"), [("run", True), ("net", False)])
def test_a_workflows_step_waits_for_the_second_approver(hood, net, as_bob, action, has_prompt):
    place = net.plain.place
    policy = another(hood, place, **{action: ["curl" if action == "run" else place]})
    prompted = []
    workflows = opened(hood, ask=(lambda *shown: prompted.append(shown)) if has_prompt else None)
    step = {"id": "a", "run": f"curl -sf {net.plain.url}/echo"}
    run = workflows.run(flow(hood, step), policy=policy)
    assert (run.state, net.plain.requests, prompted) == ("waiting", [], [])
    as_bob()
    assert (workflows.resume(run.id).state, len(net.plain.requests)) == ("done", 1)
