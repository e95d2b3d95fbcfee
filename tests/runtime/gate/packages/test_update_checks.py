"""A tool does not look for a newer version of itself, which would raise a question."""

import os

import pytest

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


@pytest.mark.skipif(not os.path.isdir("/etc/chromium.d"), reason="needs Debian's Chromium")
def test_chromium_asks_for_no_components(hood):
    def log_of(option):
        offline = "--no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND'"
        page = "--dump-dom about:blank >/dev/null"
        return hood.ok(
            f"chromium --headless {offline} --log-net-log=/tmp/log {option} {page}; cat /tmp/log"
        )

    assert "//update.googleapis.com" not in log_of("")
    assert "//updates.test" in log_of("--component-updater=url-source=https://updates.test/")
