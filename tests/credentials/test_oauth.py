import base64
import gzip
import json
from urllib.parse import parse_qsl, urlencode

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import Secrets
from fumehood.credentials import CredentialError
from fumehood.credentials.schemes import oauth
from support import snapshot
from support.network import CANARY, Handler

CLAIMS = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9."


class Endpoint(Handler):
    """The path chooses the reply's form. Each refresh token is good once."""

    def do_POST(self):
        body = self.body().decode()
        fields = json.loads(body) if body.startswith("{") else dict(parse_qsl(body))
        self.server.requests.append(fields)
        basic = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode()
        is_refresh = fields.get("grant_type") == "refresh_token"
        if CANARY not in (fields.get("client_secret"), basic.removeprefix("app:")) or (
            is_refresh and fields["refresh_token"] != f"real-refresh-{self.server.issued}"
        ):
            self.answer(b'{"error": "invalid_client"}', 400)
            return
        self.server.issued = n = self.server.issued + 1
        tokens = {"access_token": f"real/access+{n}", "refresh_token": f"real-refresh-{n}"}
        tokens |= {"id_token": f"{CLAIMS}real-signature-{n}", "expires_in": 60}
        text = json.dumps(tokens | {"again": tokens["access_token"]}).replace("/", "\\/").encode()
        match self.path:
            case "/form":
                self.answer(urlencode(tokens).encode(), X_Token=tokens["access_token"])
            case "/gzip":
                packed = gzip.compress(text)
                self.chunks([packed[:20], packed[20:]], Content_Encoding="gzip")
            case "/xml":
                self.answer(f"<access_token>{tokens['access_token']}</access_token>".encode())
            case "/bomb":
                self.answer(gzip.compress(b" " * (17 << 20) + text, 1), Content_Encoding="gzip")
            case _:
                self.answer(text)


@pytest.fixture
def auth(net):
    """The token endpoint. `net.tls` is the API, and `net.plain` a host that is allowed, not bound."""
    server = net.server(tls=True, handler=Endpoint)
    server.issued, server.hosts = 0, [server.place, net.tls.place]
    server.policy = net.allowing(*server.hosts, net.plain.place)
    net.secret("CLIENT", hosts=server.hosts, form=["client_secret"])
    return server


def test_the_secret_joins_the_form_and_its_tokens_become_placeholders(net, hood, auth, backend):
    conversation = net.conversation(policy=auth.policy)
    ask = f'curl -sS -d "grant_type=client_credentials&client_secret=$CLIENT&scope=a+b" {auth.url}'
    as_json = """-H 'Content-Type: application/json' -d "{\\"client_secret\\": \\"$CLIENT\\"}" """
    result = conversation.call(
        f"{ask}/json --http2 -D first > json; {ask}/gzip --http1.1 --compressed > gzip; {ask}/form -D headers > form;"
        f"{ask}/xml > xml; {ask}/bomb > bomb; curl -sS {as_json} {auth.url}/json > posted"
    )
    assert (result.status, result.secrets, auth.issued) == (0, ("CLIENT",), 6)
    assert "HTTP/2 200" in hood.read("first")
    assert auth.requests[0] == {"grant_type": "client_credentials", "client_secret": CANARY, "scope": "a b"}  # fmt: skip
    assert ("neither JSON nor a form" in hood.read("xml"), "16 MiB" in hood.read("bomb")) == (True, True)  # fmt: skip
    replies = [json.loads(hood.read(name)) for name in ("json", "gzip", "posted")]
    replies.append(dict(parse_qsl(hood.read("form"))))
    assert (replies[0]["expires_in"], replies[0]["id_token"].startswith(CLAIMS)) == (60, True)

    tokens = [*(reply["access_token"] for reply in replies), replies[0]["id_token"]]
    uses = [f"curl -sS -H 'Authorization: Bearer {t}' {net.tls.url}/echo >> echo" for t in tokens]
    assert conversation.call("; ".join(uses)).secrets == ("CLIENT",)
    assert [request["authorization"][7:] for request in net.tls.requests] == [
        *(f"real/access+{n}" for n in (1, 2, 6, 3)),
        f"{CLAIMS}real-signature-1",
    ]
    refresh = f"grant_type=refresh_token&refresh_token={replies[2]['refresh_token']}"
    conversation.call(f'curl -fsS -d "{refresh}&client_secret=$CLIENT" {auth.url}/json > renewed')
    assert (auth.requests[-1]["refresh_token"], auth.issued) == ("real-refresh-6", 7)
    conversation.close()
    for place in (hood.snapshot(), snapshot(hood.state)):
        assert [word for word in ("access+", "real-refresh", "real-sig", "Canary") if word in str(place)] == []  # fmt: skip


def test_neither_goes_anywhere_else_and_the_summary_says_why(net, hood, auth):
    server = net.server(tls=True)
    net.secret("OTHER", "another value", hosts=[server.place])
    policy = net.allowing(*auth.hosts, server.place, net.plain.place)
    conversation = net.conversation(policy=policy)
    reply = json.loads(conversation.call(f"curl -s -d client_secret=$CLIENT {auth.url}").stdout)
    access, refresh = reply["access_token"], reply["refresh_token"]
    bearer = f"-H 'Authorization: Bearer {access}'"
    for options, cause in {
        f"-d client_secret=$CLIENT {net.tls.url}": "its first host",
        f"-d name=$CLIENT -d client_secret=x$CLIENT {auth.url}": "all of the field client_secret",
        f"-u app:$CLIENT -d a=b {auth.url}": "`--header authorization`",
        f"{bearer} {server.url}": f"one more `--host {server.place}`",
        f"-d refresh_token={refresh} -d text={access} -H 'Authorization: Bearer {refresh}' {net.tls.url}": "only in a usual header",
    }.items():  # fmt: skip
        result = conversation.call(f"curl -s {options}")
        assert (result.secrets, cause in result.summary()) == ((), True), result.summary()
    assert (
        "another conversation"
        in net.call(f"curl -s {bearer} {net.tls.url}", policy=policy).summary()
    )
    unseen = f"curl -s -d client_secret=$CLIENT {auth.url}; curl -s {bearer} {net.plain.url}; false"
    assert f"reached {net.plain.place}" in conversation.call(unseen).summary()
    sent = str([server.requests, net.tls.requests, net.plain.requests, auth.requests[1:-1]])
    assert ("real" in sent, "Canary" in sent) == (False, False)
    net.secret("CLIENT", hosts=auth.hosts)
    assert b"removed or replaced" in conversation.call(f"curl -s {bearer} {net.tls.url}").stdout
    result = conversation.call(f"curl -s -d client_secret=$CLIENT {auth.url}")
    assert "set CLIENT again with `--form FIELD`" in result.summary()


def test_a_token_is_judged_as_its_secret_and_basic_and_a_path_can_be_declared(net, hood, auth):
    options = ["--form", "client_secret", "--header", "authorization", "--token-path", "/json"]
    hosts = [word for host in auth.hosts for word in ("--host", host)]
    done = hood.cli("secret", "set", "CLIENT", *hosts, *options, input=CANARY)
    assert f"for {auth.place}/json; the tokens" in done.stderr
    rule = {"who": "*", "allow": {"net": auth.hosts, "secret": [f"CLIENT@{auth.place}"]}}
    result = net.call(
        f"curl -s -u app:$CLIENT -d a=b {auth.url}/form;"
        f"""token=$(curl -s -u app:$CLIENT -d a=b {auth.url}/json | cut -d'"' -f4); echo $token;"""
        f'curl -s -H "Authorization: Bearer $token" {net.tls.url}',
        policy=hood.policy(rule),
    )
    assert result.stdout.startswith(b'{"error": "invalid_client"}fumehood-')
    assert ([d.target for d in result.denials], net.tls.requests) == (
        ["CLIENT"],
        [],
    )


def test_a_rotated_refresh_token_is_stored_unless_another_grant_came_with_it(net, auth):
    net.secret("LOGIN", "real-refresh-0", hosts=[auth.place], form=["refresh_token"])
    ask = f"curl -fsS {auth.url} -d client_secret=$CLIENT -d grant_type"
    result = net.call(
        f"{ask}=refresh_token -d refresh_token=$LOGIN > /tmp/reply;"
        f"""{ask}=refresh_token -d refresh_token=$(cut -d'"' -f8 /tmp/reply);"""
        f"""curl -H "Authorization: Bearer $(cut -d'"' -f4 /tmp/reply)" {net.tls.url}""",
        policy=auth.policy,
    )
    assert (
        "set LOGIN again, with one more `--host" in result.summary()
    )  # CLIENT alone is bound there.
    net.ok(
        f"{ask}=refresh_token -d refresh_token=$LOGIN && {ask}=password -d refresh_token=$LOGIN",
        policy=auth.policy,
    )
    assert [each["refresh_token"][-1] for each in auth.requests] == ["0", "1", "2", "3"]
    with Secrets() as secrets:
        vault = secrets._state.vault
        assert (vault.value(vault.find("LOGIN")).value, auth.issued) == ("real-refresh-3", 4)


def test_a_refresh_grant_must_be_the_only_one():
    def grant(target, more):
        body = b"grant_type=refresh_token&refresh_token=r" + more
        return oauth.refresh_grant(
            target, body, oauth.fields_of(b"application/x-www-form-urlencoded", body)
        )

    others = (b"&refresh_token=x", b"&grant.type=password", b"&a=b;grant_type=password")
    assert [grant(b"/", more) for more in others] == [""] * 3
    assert (grant(b"/?p=1", b"&scope=a"), grant(b"/?grant%5Ftype=password", b"")) == ("r", "")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.text('&= \n"{}ü', max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_a_token_is_replaced_or_the_reply_is_refused(noise, encoding, is_json):
    text = '{"a": [{"accessToken": "REAL"}]}' if is_json else "a=1&access_token=REAL&b=2"
    for body in (text + noise, noise + "\n" + text):
        try:
            passed = oauth.without_tokens(body.encode(encoding), lambda *_: "placeholder", 200)
        except CredentialError:
            assert body != text or (encoding != "utf-8" and not is_json)
        else:
            assert (b"REAL" in passed.replace(b"\0", b""), b"placeholder" in passed) == (
                False,
                True,
            )
