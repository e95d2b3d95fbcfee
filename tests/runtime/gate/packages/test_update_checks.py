"""A tool does not look for a newer version of itself, which would raise a question."""

from support import write


def requested(registry):
    return [path for _, path, _ in registry.server.requests]


def test_an_npm_script_contacts_no_registry(hood, registry, monkeypatch):
    write(hood.home, {".npmrc": f"registry={registry.url}/npm/\n"})
    hood.write({"package.json": '{"scripts": {"test": "sleep 1"}}'})  # npm awaits no check.
    registry.ok("npm test")
    assert requested(registry) == []
    monkeypatch.setenv("NPM_CONFIG_UPDATE_NOTIFIER", "true")
    registry.ok("npm test")
    assert requested(registry) == ["/npm/npm"]


def test_pip_asks_only_for_what_it_downloads(hood, registry, monkeypatch):
    registry.use("pip")
    # pip's own default, which Debian has changed.
    write(hood.home, {".config/pip/pip.conf": "[global]\ndisable-pip-version-check = 0\n"})
    monkeypatch.setenv("PIP_INDEX_URL", f"{registry.with_login}/pypi/simple")
    download = "pip download -q --no-input -d /tmp/wheels demo"
    registry.ok(download)
    assert "/pypi/simple/pip/" not in requested(registry)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "0")
    registry.ok(download)
    assert "/pypi/simple/pip/" in requested(registry)
