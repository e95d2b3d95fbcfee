"""Whom a registry's login serves, and for what."""

import base64

import pytest

from support import write
from support.index import PASSWORD

_TOKEN = "$(sed -n 's/.*_authToken=//p' ~/.npmrc)"


def log_in(hood, registry):
    write(hood.home, {".npmrc": f"//{registry.place}/npm/:_authToken={PASSWORD}\n"})


def curl(url, options=""):
    return (
        f'curl -s --path-as-is -o /dev/null -H "Authorization: Bearer {_TOKEN}" {options} "{url}"'
    )


def logged_in(registry):
    return [(method, path) for method, path, had_login in registry.server.requests if had_login]


def test_a_login_serves_only_downloads_from_its_own_path(backend, registry, net):
    log_in(backend, registry)
    paths = "/npm/demo /pypi/ /npm2/ /npm/../pypi/ /npm/%2e%2e/pypi/ /npm/..;/ /npm/%252e%252e/ /npm/?_method=PUT"
    commands = [curl(registry.url + path) for path in paths.split()]
    for options in ("-X PUT", "-d x", "-X GET -d x"):
        commands.append(curl(f"{registry.url}/npm/t.tgz", options))
    commands.append(curl(f"{net.plain.url}/npm/demo"))
    policy = backend.policy({"who": "*", "allow": {"net": [registry.place, net.plain.place]}})
    result = backend.call("; ".join(commands), policy=policy)
    assert logged_in(registry) == [("GET", "/npm/demo")]
    assert len(registry.server.requests) == 8  # The proxy refuses a disguised `..` outright.
    assert PASSWORD not in net.plain.requests[0]["authorization"]
    assert "serves downloads only" in result.summary()
    backend.write({"copy": PASSWORD})
    assert "redacted:FUMEHOOD_LOGIN_127_0_0_1" in backend.ok("cat copy")


def test_a_skill_needs_a_rule_and_a_deny_stops_the_agent(hood, registry):
    log_in(hood, registry)
    command, skill = curl(f"{registry.url}/npm/demo", "-f -S"), hood.skill()
    result = hood.call(command, policy=registry.policy, skill=skill)
    assert f'allow: {{secret: ["FUMEHOOD_LOGIN_*@{registry.place}"]}}' in result.summary()
    allowed = {"net": [registry.place]}
    for deny in ({"secret": ["*"]}, {"read": ["~/.npmrc"]}):
        hood.call(command, policy=hood.policy({"who": "agent", "allow": allowed, "deny": deny}))
    assert (logged_in(registry), len(registry.server.requests)) == ([], 3)
    allowed["secret"] = [f"FUMEHOOD_LOGIN_*@{registry.place}"]
    hood.ok(command, policy=hood.policy({"who": "*", "allow": allowed}), skill=skill)
    assert len(logged_in(registry)) == 1


def test_a_project_cannot_lead_a_login_elsewhere(hood, registry, net, monkeypatch):
    """It names another server for each of the user's logins, which has no URL of the user's."""
    for name in ("NPM_TOKEN", "UV_INDEX_CORP_PASSWORD", "CARGO_REGISTRIES_CORP_TOKEN"):
        monkeypatch.setenv(name, PASSWORD)
    server = f"<servers><server><id>corp</id><password>{PASSWORD}</password></server></servers>"
    netrc = f"machine 127.0.0.1 login me password {PASSWORD}"
    write(hood.home, {".m2/settings.xml": f"<settings>{server}</settings>", ".netrc": netrc})
    mirror = f"<mirrors><mirror><id>corp</id><url>{registry.url}</url></mirror></mirrors>"
    hood.write(
        {
            ".npmrc": f"registry={registry.url}/npm/\n//{registry.place}/:_authToken=${{NPM_TOKEN}}\n",
            "uv.toml": f'[[index]]\nname = "corp"\nurl = "{registry.url}/pypi/simple"\n',
            ".cargo/config.toml": f'[registries.corp]\nindex = "sparse+{registry.url}/cargo/"\n',
            ".mvn/settings.xml": f"<settings>{mirror}</settings>",
            "dotfiles/pip.conf": f"[global]\nindex-url = {registry.url}\nfind-links = {net.files}\n",
        }
    )
    (hood.home / ".pip").symlink_to(hood.ws / "dotfiles")
    assert "FUMEHOOD_LOGIN" not in registry.ok(f"env; test ! -e {net.files}")
    assert not registry.finds_password()
    result = hood.call("npm view demo", policy=registry.policy)
    assert (logged_in(registry), len(registry.server.requests) > 0) == ([], True)
    assert "may not say where $NPM_TOKEN goes" in result.summary()

    write(hood.home, {".npmrc": f"//{registry.place}/:_authToken=${{NPM_TOKEN}}\n"})
    assert registry.ok("npm view demo version") == "1.0.0\n"


def test_a_projects_files_are_shown_without_logins_and_never_replaced(anywhere):
    hood, url = anywhere, f"https://me:{PASSWORD}@api.test/simple"
    server = f"<servers><server><id>central</id><password>{PASSWORD}</password></server></servers>"
    files = {
        "web/.npmrc": f"# {PASSWORD}\nregistry={url}\nsave-exact=true\n",
        "uv.toml": f'index-url = "{url}"\n',
        ".cargo/config.toml": f'[registries.a]\nindex = "https://api.test"\ntoken = "{PASSWORD}"\n',
        ".mvn/settings.xml": f"<settings>{server}</settings>",
        "env/pip.conf": f"[global]\nindex-url = {url}\n",
    }
    hood.write(files | {f"{number}/uv.toml": "" for number in range(100)})  # They crowd none out.
    shown = hood.ok(f"cat {' '.join(files)} | rev")
    assert ("\n".join(line[::-1] for line in shown.split("\n"))).count("api.test") == 4
    assert PASSWORD[::-1] not in shown
    hood.call("for f in " + " ".join(files) + "; do cp $f x; echo >> $f; mv x $f; done; rm -f x")
    assert {name: hood.read(name) for name in files} == files


def test_a_symlink_shows_no_hidden_file_as_settings(hood):
    hood.write(
        {".env": 'token="Hidden-Value"\nurl="https://a:bcde@api.test"\nother="Hidden-Too"\n'}
    )
    for link in (hood.ws / "uv.toml", hood.ws / ".npmrc", hood.home / ".npmrc"):
        link.symlink_to(hood.ws / ".env")
    assert "Hidden" not in hood.ok("cat uv.toml .npmrc .env ~/.npmrc; true")


def test_every_spelling_of_a_login_is_replaced(hood, monkeypatch):
    encoded, basic = (base64.b64encode(f"{u}{PASSWORD}".encode()).decode() for u in ("", "me:"))
    url = f"https://me:{PASSWORD}@api.test/a"
    npmrc = (
        f'\ufeff//api.test/a/:_authToken = "{PASSWORD}" \r\n//api.test/b/:_auth={basic} ; old\r\n'
        f"//api.test/c/:_password={encoded}\r\n;_authToken={PASSWORD}\r\n{PASSWORD}\r\n"
        f"proxy=me:{PASSWORD}@proxy\r\n@a:registry=https://api.test/{PASSWORD.replace('-', '')}/\r\n"
    )
    header = f"<httpHeaders><property><name>Private-Token</name><value>{PASSWORD}</value></property></httpHeaders>"
    maven = f"""<settings><!-- {PASSWORD} --><proxies><proxy><password>{PASSWORD}</password></proxy></proxies>
      <servers><server><id>central</id><configuration>{header}</configuration></server></servers>
      <profiles><profile><properties><gpg.passphrase>{PASSWORD}</gpg.passphrase></properties></profile></profiles>
    </settings>"""
    files = {
        ".npmrc": npmrc,
        ".pip/pip.conf": f"[install]\nExtra_Index_URL =\n  {url}\n  https://{PASSWORD}@api.test\n",
        ".config/uv/uv.toml": f'index-url = "{url}',
        ".cargo/config": f'[env]\nMY_TOKEN = {{value = "{PASSWORD}"}}\n[registry]\ntoken = "{PASSWORD}"',
        ".m2/settings.xml": maven,
    }
    write(hood.home, files)
    variables = {"UV_INDEX": f"a={url}", "GOPROXY": f"{url}|{url[8:]},direct", "PIP_PROXY": url}
    variables |= {
        "UV_PUBLISH_TOKEN": PASSWORD,
        "NPM_CONFIG__AUTH": basic,
        "CARGO_REGISTRY_TOKEN": PASSWORD,
    }
    variables |= {"PIP_INDEX_URL": f"https://me@corp.test:p@{PASSWORD}@api.test/@a/simple"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    output = hood.ok("(env; find -L ~ -type f ! -name *.jks -exec cat {} +) | rev")
    shown = "\n".join(line[::-1] for line in output.split("\n"))
    assert [form for form in ("Canary", encoded[:20], basic[:20]) if form in shown] == []
    assert shown.count("@api.test") == 6
    for kept in ("UV_INDEX=a=https://me:", "/c/:_password=", "Private-Token", "cannot read"):
        assert kept in shown


def test_a_login_that_is_added_later_does_not_reach_a_live_command(backend):
    backend.write({"old/uv.toml": ""})
    line = (
        "echo ready; until [ -s plain/uv.toml ]; do sleep 0.05; done; cat uv.toml */uv.toml | rev"
    )
    process = backend.start("exec", "--live", "--", "sh", "-c", line)
    assert process.stdout.readline() == "ready\n"
    login = f'index-url = "https://me:{PASSWORD}@api.test/simple"\n'
    write(backend.base, {"a": login, "b": login})
    (backend.base / "a").rename(backend.ws / "uv.toml")
    (backend.base / "b").rename(backend.ws / "old/uv.toml")
    backend.write({"plain/uv.toml": "offline = true\n"})
    shown = process.communicate()[0][::-1]
    assert ("offline = true" in shown, PASSWORD in shown) == (True, False)
    assert backend.read("old/uv.toml") == login


def test_a_login_in_a_versions_settings_is_hidden(hood, monkeypatch):
    top, login = hood.home / ".pyenv", f"[global]\nindex-url = https://me:{PASSWORD}@api.test\n"
    files = {"versions/3/pip.conf": login, "versions/3/etc/npmrc": f"_authToken={PASSWORD}\n"}
    files["versions/3/.condarc"] = f"channels: [https://me:{PASSWORD}@api.test]\n"
    write(top, files | {"shims/x": "", "versions/4/pip.conf": "[global]\n"})
    monkeypatch.setenv("PATH", f"{top}/shims:/usr/bin:/bin")
    assert hood.ok(f"cd {top}; cat {' '.join(files)} versions/4/pip.conf") == "[global]\n"


def test_a_call_that_reads_a_login_which_came_after_its_start_is_stopped(hood, has_overlay):
    if not has_overlay:
        pytest.skip("a mirror shows no later file")
    for name, login, is_shown in (("plain", "", True), ("secret", f"me:{PASSWORD}@", False)):
        (hood.ws / name).mkdir()
        line = f"echo ready; read go; cat {name}/uv.toml | rev"
        process = hood.start("exec", "--", "sh", "-c", line)
        assert process.stdout.readline() == "ready\n"
        hood.write({f"{name}/uv.toml": f'index-url = "https://{login}api.test/simple"\n'})
        shown = process.communicate("\n")[0][::-1]
        assert ("api.test" in shown, process.returncode == 0) == (is_shown, is_shown)
