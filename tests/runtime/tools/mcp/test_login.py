"""OAuth logins to remote MCP servers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
import requests
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer

from fumehood import Answer, FumehoodError, McpClient, Secrets, add_server, remove_server
from support.mcp_remote import Accounts, serving
from support.network import Handler


def yes(*_):
    return Answer(allow=True)


def get(net, url):
    with requests.Session() as browser:
        browser.trust_env = False
        return browser.get(url, verify=net.authority, timeout=30)


def protected(accounts):
    def app_at(url):
        auth = AuthSettings(
            issuer_url=url,
            resource_server_url=f"{url}/mcp",
            validate_token_resource=True,
            required_scopes=["notes"],
            client_registration_options={"enabled": True},
        )
        server = MCPServer("r", auth=auth, auth_server_provider=accounts, log_level="CRITICAL")

        @server.tool()
        def me() -> str:
            return f"you sent {get_access_token().token}"

        return server.streamable_http_app()

    return app_at


def allowing(hood, *urls, **more):
    places = [urlsplit(url).netloc for url in urls]
    return hood.policy(
        {"who": "*", "allow": {"net": places, "tool": ["*"], "secret": ["*"]}, **more}
    )


def stored():
    with Secrets() as secrets:
        return [secret.name for secret in secrets.stored()]


@pytest.mark.parametrize(
    "method",
    [
        "client_secret_basic",
        *(pytest.param(m, marks=pytest.mark.long) for m in (None, "client_secret_post")),
    ],
)
def test_a_login_is_renewed_and_no_token_is_seen(hood, net, method):
    accounts = Accounts(method=method)
    with serving(net, protected(accounts)) as url:
        add_server("r", url=f"{url}/mcp")
        policy = allowing(hood, url)

        def client():
            return McpClient(net.conversation(policy=policy, ask=yes))

        def once(_=None):
            with client() as c:
                return c.call("r/me")

        with client() as c:
            assert "fumehood mcp login r" in c.call("r/me").summary()
            c.login("r", lambda page: get(net, page))
            first = c.call("r/me")
            assert first.stdout.startswith(b"you sent "), first.summary()
            assert "MCP_LOGIN_R" in first.secrets
            accounts.access.clear()
            second = c.call("r/me")
            with ThreadPoolExecutor() as pool:  # Each refresh token works once.
                results = [first, second, *pool.map(once, range(2))]
            assert [result.status for result in results] == [0] * 4
            files = b"".join(f.read_bytes() for f in hood.state.rglob("*") if f.is_file())
            assert not any(t in str(results) or t.encode() in files for t in accounts.issued)
            accounts.access.clear(), accounts.refresh.clear()
            assert "fumehood mcp login r" in c.call("r/me").summary()
            assert (c.logout("r"), c.logout("r"), stored()) == (True, False, [])


def test_the_command_line_logs_in_and_a_token_serves_one_url_and_the_policy(hood, net):
    with serving(net, protected(Accounts(refreshes=False))) as url:
        add_server("r", url=f"{url}/mcp")
        argv = ["-m", "fumehood", "mcp", "login", "r", "--policy", allowing(hood, url)]
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, *argv], **pipes) as login:
            page = next(line for line in login.stderr if line.startswith("https://")).strip()
            back = dict(parse_qsl(urlsplit(page).query))["redirect_uri"]
            assert get(net, f"{back}?code=forged&state=wrong").status_code == 404
            assert get(net, page).status_code == 200
            assert "logged in to r" in login.stderr.read()

        def me(**more):
            with McpClient(net.conversation(policy=allowing(hood, url, **more), ask=yes)) as c:
                return c.call("r/me")

        assert me().status == 0
        probe = f'curl -s -o /dev/null -w "%{{http_code}}" -H "Authorization: Bearer $MCP_LOGIN_R" {url}/mcp'
        shell = net.conversation(policy=allowing(hood, url)).call(f"env | grep ^MCP_; {probe}")
        assert (shell.stdout, shell.secrets) == (b"401", ())
        assert "MCP_LOGIN_R, which the policy denies" in me(deny={"secret": ["*"]}).summary()
        remove_server("r"), add_server("r", url=f"{url}/mcp/")
        assert me().secrets == ()
        remove_server("r")
        add_server("r", url=f"{url}/mcp?x", headers={"Authorization": "Bearer ${MCP_LOGIN_R}"})
        assert "MCP_LOGIN_R: is not set" in me().summary()
        assert (hood.cli("mcp", "remove", "r").returncode, stored()) == (0, [])
        assert "no login to r" in hood.cli("mcp", "logout", "r").stderr


def test_a_login_works_on_docker(hood, net, docker):
    with serving(net, protected(Accounts())) as url:
        add_server("r", url=f"{url}/mcp")
        conversation = net.conversation(policy=allowing(hood, url), ask=yes, backend="docker")
        with McpClient(conversation) as c:
            c.login("r", lambda page: get(net, page))
            assert (result := c.call("r/me")).stdout.startswith(b"you sent "), result.summary()


class Metadata(Handler):
    """Answers each path as the test has said."""

    def do_GET(self):
        self.server.requests.append((self.path, self.body()))
        status, body, headers = self.server.answers.get(self.path, (404, {}, {}))
        self.answer(json.dumps(body).encode(), status, **headers)

    do_POST = do_GET


def test_hostile_metadata_gets_no_code_and_reaches_no_private_address(hood, net):
    server, other = net.server(tls=True, handler=Metadata), net.server(tls=True, handler=Metadata)
    own, far, other.answers = server.url, f"https://other.test:{other.port}", {}
    add_server("r", url=f"{own}/mcp")
    rule = {"who": "*", "allow": {"net": [server.place, "*:*"]}}
    client, shown = McpClient(net.conversation(policy=hood.policy(rule))), []

    def log_in(resource=(), issuer=(), answer=(), paths=(), named=f"{own}/about"):
        def browser(page):
            shown.append(page)
            asked = dict(parse_qsl(urlsplit(page).query))
            given = {"code": "THE-CODE", "state": asked["state"], **dict(answer)}
            get(net, f"{asked['redirect_uri']}?{urlencode(given)}")

        about = {"resource": f"{own}/mcp", "authorization_servers": [own], **dict(resource)}
        ends = {f"{k}_endpoint": f"{own}/{k}" for k in ("authorization", "token", "registration")}
        meta = {"issuer": own, "code_challenge_methods_supported": ["S256"], **ends, **dict(issuer)}
        server.answers = {
            "/mcp": (401, {}, {"WWW_Authenticate": f'Bearer resource_metadata="{named}"'}),
            "/about": (200, about, {}),
            "/.well-known/oauth-authorization-server": (200, meta, {}),
            "/registration": (201, {"client_id": "c"}, {}),
            "/token": (200, {"access_token": "an-access-token"}, {}),
            **dict(paths),
        }
        client.login("r", browser)

    def refused(words, **case):
        with pytest.raises(FumehoodError) as caught:
            log_in(**case)
        assert words in caught.value.result.summary(), case

    private, not_https = "a private address", "not a plain https address"
    refused(private, named=f"{far}/about")
    refused(private, resource={"authorization_servers": [far]})
    refused(private, issuer={"registration_endpoint": f"{far}/registration"})
    refused(not_https, named=f"{net.plain.url}/about")
    for page in (net.plain.url, "file:///a", "javascript:1", f"{own}@a.test", f"{own}/$(a)\x1b"):
        refused(not_https, issuer={"authorization_endpoint": page})
    refused(not_https, issuer={"token_endpoint": net.plain.url})
    for resource in (f"{far}/mcp", f"{own}/mc", "https://["):
        refused("which is another server", resource={"resource": resource})
    refused("no valid `authorization_servers`", resource={"authorization_servers": 1})
    refused("is that of", issuer={"issuer": far})
    refused("PKCE", issuer={"code_challenge_methods_supported": ["plain"]})
    refused("would go to another host", issuer={"authorization_endpoint": f"{far}/a"})
    refused("sets a field", issuer={"authorization_endpoint": f"{own}/a?redirect_uri={far}"})
    refused("--client-id", issuer={"registration_endpoint": None})
    assert shown == []
    names_itself = {"authorization_response_iss_parameter_supported": True}
    refused("is not from", issuer=names_itself | {"authorization_endpoint": f"{far}/a"})
    refused("is not from", answer={"iss": far, "error": "believe me"})
    refused("said: access_denied", answer={"error": "access_denied"})
    assert "THE-CODE" not in str(server.requests)
    refused(private, issuer={"token_endpoint": f"{far}/token"})
    refused("status 307", paths={"/token": (307, {}, {"Location": f"{own}/elsewhere"})})
    assert "/elsewhere" not in dict(server.requests)
    assert (other.connections, net.plain.connections, stored()) == (0, 0, [])
    log_in(issuer=names_itself, answer={"iss": own})
    assert stored() == ["MCP_LOGIN_R"]
    rule["allow"]["net"].append(f"other.test:{other.port}")
    hood.policy(rule)
    refused("publishes no OAuth metadata", resource={"authorization_servers": [far]})
    assert (other.connections > 0, stored()) == (True, ["MCP_LOGIN_R"])


def test_a_login_replaces_and_removes_no_other_secret(hood, net):
    with Secrets() as secrets:
        secrets.set("MCP_CLIENT_ID", "the user's own", hosts=["a.test"])
    add_server("id", url="https://a.test/mcp")
    with McpClient(hood.conversation()) as c:
        with pytest.raises(FumehoodError, match="would replace the secret MCP_CLIENT_ID"):
            c.login("id", print)
        assert (c.logout("id"), stored()) == (False, ["MCP_CLIENT_ID"])
