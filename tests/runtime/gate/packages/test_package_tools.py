"""Each real tool downloads with the user's login, and works offline from the host's cache."""

import os
import shutil
import subprocess

import pytest

from fumehood.sandbox import remove
from support import snapshot, write
from support.index import PASSWORD
from support.registries import PARENT, POM, Registry

CARGO_PROJECT = {
    "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\n'
    '[dependencies]\ndemo = {version = "1", registry = "my-corp"}\n',
    "src/lib.rs": "",
}
MAVEN_PROJECT = {"pom.xml": POM.format(f"<parent>{PARENT}</parent><artifactId>app</artifactId>")}


def check_caches(hood, registry, cache, download, offline):
    """A download serves the chain's later calls; the host's serves any, and is never written."""
    cache = hood.home / cache
    cache.mkdir(parents=True, exist_ok=True)
    registry.ok(download)
    assert any(had_login for *_, had_login in registry.server.requests)
    registry.server.requests.clear()
    registry.ok(offline)
    assert (registry.server.requests, os.listdir(cache)) == ([], [])

    remove(hood.state / "homes")
    assert hood.call(offline, policy=registry.policy).status != 0
    registry.bare(download)
    registry.server.requests.clear()
    before = snapshot(cache)
    registry.ok(offline)
    assert not registry.finds_password(cache)
    assert (registry.server.requests, snapshot(cache)) == ([], before)


def test_pip_uses_its_settings_and_netrc(hood, registry):
    registry.use("pip")
    settings = f"[global]\nindex-url = {registry.url}/pypi/simple\ndisable-pip-version-check = 1\n"
    netrc = (
        f"machine 127.0.0.1 login me password {PASSWORD}\nmachine b.test login a password Other-1"
    )
    write(hood.home, {".config/pip/pip.conf": settings, ".netrc": netrc})
    assert "b.test" not in registry.ok("pip download -q --no-input demo && cat ~/.netrc")
    assert (hood.ws / "demo-1.0-py3-none-any.whl").exists()
    assert not registry.finds_password()


def test_pip_reads_the_hosts_cache_but_no_entry_with_a_login(hood, net, monkeypatch):
    registry = Registry(net, monkeypatch, tls=True)  # pip caches nothing from http.
    registry.use("pip")
    monkeypatch.setenv("PIP_INDEX_URL", f"{registry.with_login}/pypi/simple")
    monkeypatch.setenv("PIP_CERT", str(net.authority))
    download = "pip download -q --no-input --disable-pip-version-check -d $(mktemp -d -p /tmp) demo"
    for vary, is_cached in (("Accept", True), ("Authorization", False)):
        registry.server.vary = vary
        remove(hood.home / ".cache")
        registry.bare(download.replace("/tmp", str(hood.base)))
        registry.server.requests.clear()
        assert not registry.finds_password(hood.home / ".cache/pip")
        registry.ok(download)
        assert any(path.endswith(".whl") for _, path, _ in registry.server.requests) != is_cached


def test_uv(hood, registry, monkeypatch):
    registry.use("uv")
    index = f'[[index]]\nname = "my-corp"\nurl = "{registry.url}/pypi/simple"\ndefault = true\n'
    write(hood.home, {".config/uv/uv.toml": index})
    monkeypatch.setenv("UV_INDEX_MY_CORP_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_CORP_PASSWORD", PASSWORD)
    install = "rm -rf out; uv pip install -q --python /usr/bin/python3 --target out demo"
    check_caches(hood, registry, ".cache/uv", install, f"{install} --offline && cat out/demo.py")


def test_npm(hood, registry):
    lines = f"registry={registry.url}/npm/\n//{registry.place}/npm/:_authToken={PASSWORD}\n"
    write(hood.home, {".npmrc": lines + "audit=false\nupdate-notifier=false\n"})
    hood.write({"package.json": "{}"})
    install = "rm -rf node_modules; npm install --no-package-lock demo"
    check_caches(hood, registry, ".npm", install, f"{install} --offline")


def test_cargo(hood, registry):
    registry.use("cargo")
    config = f'[registries.my-corp]\nindex = "sparse+{registry.url}/cargo/index/"\n'
    config += '[registry]\nglobal-credential-providers = ["cargo:token"]\n'
    token = f'[registries.my-corp]\ntoken = "Bearer {PASSWORD}"\n'
    write(hood.home / ".cargo", {"config.toml": config, "credentials.toml": token})
    hood.write(CARGO_PROJECT)
    check_caches(hood, registry, ".cargo/registry", "cargo fetch", "cargo build --offline")
    done = subprocess.run(["cargo", "build", "-v", "--offline"], capture_output=True, text=True)
    assert "Fresh demo" in done.stderr  # The sandbox had the sources at the host's own paths.


def test_maven_with_an_encrypted_password_over_tls(hood, net, monkeypatch):
    registry = Registry(net, monkeypatch, tls=True)
    registry.use("mvn")
    monkeypatch.setenv("MAVEN_OPTS", f"-Duser.home={hood.home} -XX:TieredStopAtLevel=1")

    def encrypted(option, password):
        output = subprocess.check_output(["mvn", "-B", option, password], text=True)
        return output[output.index("{") : output.index("}") + 1]

    master = encrypted("--encrypt-master-password", "a master")
    security = f"<settingsSecurity><master>{master}</master></settingsSecurity>"
    write(hood.home / ".m2", {"settings-security.xml": security})
    settings = f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
      <mirrors><mirror><id>c</id><mirrorOf>*</mirrorOf><url>{registry.url}/maven</url></mirror></mirrors>
      <servers><server><id>c</id><username>me</username>
        <password>{encrypted("--encrypt-password", PASSWORD)}</password></server></servers>
    </settings>"""
    write(hood.home / ".m2", {"settings.xml": settings})
    hood.write(MAVEN_PROJECT)
    cache = hood.home / ".m2/repository"
    cache.mkdir(exist_ok=True)
    registry.ok("mvn -B validate")
    assert os.listdir(cache) == []
    assert not registry.finds_password()

    remove(hood.state / "homes")
    assert hood.call("mvn -B -o validate").status == 1
    shutil.copytree(net.files / "maven", cache, dirs_exist_ok=True)
    hood.ok("mvn -B -o validate")


def test_go(hood, net, monkeypatch):
    registry = Registry(net, monkeypatch, tls=True)  # Go sends no login over http.
    registry.use("go")
    settings = f"GOPROXY={registry.url}/go,off\nGOSUMDB=off\n"
    netrc = f"machine 127.0.0.1\nlogin me\npassword {PASSWORD}\n"
    write(hood.home, {".config/go/env": settings, ".netrc": netrc})
    hood.write({"go.mod": "module app\ngo 1.19\nrequire example.com/demo v1.0.0\n"})
    download = "go mod download example.com/demo"
    check_caches(hood, registry, "go/pkg/mod", download, f"GOPROXY=off {download}")


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_projects_npmrc_holds_with_its_own_login(hood, registry, is_tracked):
    settings = f"registry={registry.url}/npm/\naudit=false\nupdate-notifier=false\n"
    if is_tracked:
        hood.repository({".npmrc": "audit=false\n"})
    real = f"{settings}//{registry.place}/npm/:_authToken={PASSWORD}\n"
    hood.write({".npmrc": real, "package.json": "{}"})
    registry.ok("npm install demo")
    assert (hood.ws / "node_modules/demo/i.js").exists()
    assert not registry.finds_password()
    hood.ok("git init -q; git add -A; git commit -qm all")
    assert "registry=" not in hood.git("log", "-p", "--", ".npmrc")
    assert hood.read(".npmrc") == real
