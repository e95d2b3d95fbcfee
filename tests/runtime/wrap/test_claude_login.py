"""The real Claude Code with a made-up subscription, whose provider is a server on loopback."""

import json
import socket
import threading
import time

import pytest

from support import network, write
from support.network import Handler, Server, pump
from support.wrapped import ClaudeModel, bash, run_claude

LENT, HOSTS_REFRESH, OF_MCP = (f"sk-ant-made-up-{n}-0123456789" for n in ("lent", "host", "mcp"))
SCOPES = ["user:inference", "user:profile"]


def tokens(number):
    return [f"sk-ant-made-up-{kind}-{number}-0123456789" for kind in ("access", "refresh")]


class Provider(Handler):
    """Each login lasts a second. Messages go on to the scripted model."""

    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path, dict(self.headers), b""))
        account = {"uuid": "a", "email": "a@example.com"}
        organization = {"uuid": "o", "organization_type": "claude_max"}
        self.answer(json.dumps({"account": account, "organization": organization}).encode())

    def do_POST(self):
        body, server = self.body(), self.server
        server.requests.append((self.headers["Host"], self.path, dict(self.headers), body))
        if self.path == "/v1/oauth/token":
            server.logins += 1
            access, refresh = tokens(server.logins)
            given = {"access_token": access, "refresh_token": refresh, "scope": " ".join(SCOPES)}
            lasts = 1 if server.logins == 1 else 86400
            self.answer(json.dumps(given | {"expires_in": lasts}).encode())
            return
        with socket.create_connection(("127.0.0.1", server.model.server_port)) as far:
            far.sendall(
                b"POST /v1/messages HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            self.wfile.write(far.makefile("rb").read())
        self.close_connection = True


class CompanyProxy(Handler):
    """It leads every name to the provider above."""

    def do_CONNECT(self):
        self.server.requests.append(self.path)
        with socket.create_connection(("127.0.0.1", self.server.provider.port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
            pump(self.connection, far)
        self.close_connection = True


@pytest.fixture
def provider(claude, monkeypatch):
    names = "DNS:api.anthropic.com,DNS:platform.claude.com"
    authority, certificate = network.make_certificates(claude.base, names)
    with Server(Provider, certificate) as server, Server(CompanyProxy, None) as proxy:
        server.logins, proxy.provider, server.proxy = 0, server, proxy
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        yield server


def test_a_login_is_lent_made_and_renewed_and_reaches_only_its_provider(
    claude, provider, monkeypatch
):
    login = {"accessToken": LENT, "refreshToken": HOSTS_REFRESH, "scopes": SCOPES}
    login["expiresAt"] = int(time.time() + 86400) * 1000
    stored = json.dumps({"claudeAiOauth": login, "mcpOAuth": {"s": {"accessToken": OF_MCP}}})
    write(claude.home, {".claude/.credentials.json": stored})

    def run(*steps):
        with ClaudeModel(steps) as provider.model:
            done = claude.cli("claude", "-p", "do it", timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr
        sent = [h for _, path, h, _ in provider.requests if path.startswith("/v1/messages")]
        return provider.model, {k.lower(): v for k, v in sent[-1].items()}["authorization"]

    model, bearer = run(bash("env; cat ~/.claude/login/.cred*"), bash(f"echo {LENT} > leaked"))
    assert bearer == f"Bearer {LENT}"
    assert "no call may be given the program's login" in model.told[1]
    assert LENT not in model.sent
    (kept,) = (claude.state / "programs").rglob(".credentials.json")
    assert [t in kept.read_text() for t in (LENT, HOSTS_REFRESH, OF_MCP)] == [True, False, False]

    done = claude.cli("claude", "auth", "login", input="made-up-code#state\n", timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    access, refresh = tokens(2)
    model, bearer = run(bash(f"echo {refresh} > leaked"))
    assert bearer == f"Bearer {access}"
    assert "no call may be given the program's login" in model.told[0]

    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", given := tokens(9)[0])
    model, bearer = run(bash(f"echo {given} > leaked"))
    assert bearer == f"Bearer {given}"

    assert claude.snapshot() == {}
    assert HOSTS_REFRESH not in repr(provider.requests)
    assert set(provider.proxy.requests) == {"api.anthropic.com:443", "platform.claude.com:443"}
    assert (claude.home / ".claude/.credentials.json").read_text() == stored


def test_no_login_enters_for_another_server(claude, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", LENT)
    write(
        claude.home,
        {".claude/.credentials.json": json.dumps({"claudeAiOauth": {"accessToken": LENT}})},
    )
    model = run_claude(claude)
    assert model.done.stdout == "Done.\n"
    assert LENT not in "".join(model.headers)
    assert list((claude.state / "programs").rglob(".credentials.json")) == []
