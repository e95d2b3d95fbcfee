"""A made-up subscription. One loopback server is the proxy, and all the hosts behind it."""

import base64
import json
import ssl
import time
from contextlib import suppress

import pytest

from support import write
from support.network import make_certificates
from support.responses import Handler, ResponsesModel, code, shell


def token(name):
    claims = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account"}
    body = {"name": name, "exp": int(time.time()) + 86400, "https://api.openai.com/auth": claims}
    return f"e30.{base64.urlsafe_b64encode(json.dumps(body).encode()).decode().rstrip('=')}.c2ln"


HOSTS, OWN = (
    {f"{kind}_token": token(f"{who}-{kind}") for kind in ("id", "access", "refresh")}
    for who in "ho"
)
ANSWERS = {
    "/api/accounts/deviceauth/usercode": {
        "device_auth_id": "d",
        "user_code": "AB-12",
        "interval": "0",
    },
    "/api/accounts/deviceauth/token": dict.fromkeys(
        ("authorization_code", "code_challenge", "code_verifier"), "x"
    ),
    "/oauth/token": OWN,
}


class Provider(Handler):
    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, True) as inner:
            Provider(inner, self.client_address, self.server)

    def parse_request(self):
        is_parsed = super().parse_request()
        if is_parsed and self.command != "CONNECT":
            self.server.reached.add(self.headers["Host"] + self.path.partition("?")[0])
        return is_parsed

    def do_POST(self):
        if self.path.endswith("/responses"):
            return super().do_POST()
        self.rfile.read(int(self.headers["Content-Length"]))
        return self.answer(200, json.dumps(ANSWERS.get(self.path, {})))


@pytest.fixture
def provider(codex, monkeypatch):
    names = "DNS:chatgpt.com,DNS:auth.openai.com,DNS:api.openai.com"
    authority, certificate = make_certificates(codex.base, names)
    with ResponsesModel([], handler=Provider) as server:
        server.tls, server.reached = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), set()
        server.tls.load_cert_chain(certificate)
        monkeypatch.delenv("OPENAI_API_KEY")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        monkeypatch.setenv("https_proxy", server.url.removesuffix("/v1"))
        yield server


def test_a_login_is_the_programs_own_and_a_key_stays_outside(codex, provider):
    def run(*steps):
        provider.steps = list(steps)
        done = codex.cli("codex", "exec", "--skip-git-repo-check", "do it")
        assert done.returncode == 0, done.stderr
        return provider.headers[-1]["Authorization"].removeprefix("Bearer ")

    def private():
        return "".join(file.read_text() for file in codex.state.glob("programs/*/auth.json"))

    stored = json.dumps(
        {"tokens": HOSTS | {"account_id": "account"}, "last_refresh": "2026-01-01T00:00:00Z"}
    )
    write(codex.home, {".codex/auth.json": stored})
    search = code("text(await tools.web__run({search_query: [{q: 'SEARCHED'}]}))")
    steps = (shell("env; cat ~/.codex/auth.json"), shell(f"echo {HOSTS['id_token']}"), search)
    assert run(*steps) == HOSTS["access_token"]
    assert "Output:\n****" in provider.told[1]
    (question,) = codex.records().questions()
    assert question.id in provider.told[2]
    assert "SEARCHED" in codex.cli("approvals", "show", question.id).stdout
    assert not any(secret in provider.sent for secret in HOSTS.values())
    assert HOSTS["refresh_token"] not in private()
    assert all(place.startswith("chatgpt.com/backend-api/") for place in provider.reached)
    assert not any("search" in place or "analytics" in place for place in provider.reached)
    assert (codex.home / ".codex/auth.json").read_text() == stored

    key = "sk-made-up-0123456789abcdef"
    write(codex.home, {".codex/auth.json": json.dumps({"OPENAI_API_KEY": key})})
    assert (run(), private()) == (key, "")
    assert "api.openai.com/v1/responses" in provider.reached

    write(codex.home, {".codex/auth.json": stored})
    done = codex.cli("codex", "login")
    assert (done.returncode, "AB-12" in done.stdout) == (0, True), done.stderr
    assert not any("revoke" in place for place in provider.reached)
    assert run() == OWN["access_token"]
    assert OWN["refresh_token"] in private()
