import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from fumehood.sandbox import remove
from support import Hood
from support.network import Network

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("as_root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def hood(tmp_path, monkeypatch):
    """A workspace, a home folder and a state of the test's own."""
    made = Hood(tmp_path)
    for name in list(os.environ):
        if name.startswith(
            ("FUMEHOOD_", "OPENAI_", "ANTHROPIC_", "GIT_", "XDG_", "VIRTUAL_ENV", "DBUS_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(made.home))
    monkeypatch.setenv("FUMEHOOD_HOME", str(made.state))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.chdir(made.ws)
    yield made
    made.close()
    os.chdir("/")
    remove(tmp_path)


@pytest.fixture(scope="session")
def has_overlay():
    return b"--overlay" in subprocess.check_output([shutil.which("bwrap"), "--help"])


@pytest.fixture(params=["overlay", "mirror"])
def staged(request, hood, monkeypatch, has_overlay):
    """`hood`, once for each kind of stage. Neither may fall back on the other."""
    if request.param == "overlay" and not has_overlay and not os.environ.get("CI"):
        pytest.skip("this bubblewrap has no --overlay")
    monkeypatch.setenv("FUMEHOOD_STAGE", request.param)
    return hood


@pytest.fixture
def net(hood, monkeypatch):
    """Servers on loopback, names that lead to them, and an encrypted store."""
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "a test's password")
    with Network(hood) as network:
        monkeypatch.setenv("SSL_CERT_FILE", str(network.authority))
        yield network
