import fnmatch
import gc
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from fumehood.sandbox import remove
from fumehood.sandbox.docker.backend import refuse_links
from fumehood.sandbox.egress.trust import READ_VARIABLES
from fumehood.sandbox.seccomp import compiled_filter
from fumehood.sandbox.system.copies import SystemCopies
from support import LONG, PROJECT, Hood, examples
from support.machine_cache import VARIABLE
from support.network import Network, make_certificates
from support.registries import registry  # noqa: F401
from support.warm import Warm

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=examples(100),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # As the command has it. The SDKs make many objects and no garbage.


DOCKER_HOST = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
PLACES = ("bwrap-overlay", "bwrap-mirror", "docker-overlay", "docker-mirror", "docker-copy")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for text in (
        "meets_rights: scripts/test repeats it as an ordinary user",
        "long: it runs only with LONG=1",
        "places(*names): without LONG=1, where it runs; by default everywhere but docker-mirror",
    ):
        config.addinivalue_line("markers", text)


def pytest_addoption(parser):
    text = "where `staged` tests run: a pattern such as docker-*; by default bwrap-*"
    parser.addoption("--staged", default="bwrap-*", help=text)


def pytest_generate_tests(metafunc):
    if "staged" in metafunc.fixturenames:
        places = fnmatch.filter(PLACES, metafunc.config.getoption("staged"))
        metafunc.parametrize("staged", places, indirect=True)


def _is_long(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if places := item.get_closest_marker("places"):
        is_extra = given.get("anywhere", given.get("staged")) not in (None, *places.args)
    else:  # It shares its stage with bwrap-mirror, and its backend with docker-overlay.
        is_extra = given.get("anywhere") == "docker-mirror"
    return is_extra or item.get_closest_marker("long")


def _repeats(items):
    """Of a table of cases, the usual place gets every row, and each other place every third."""
    rows = Counter()
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        place = given.get("anywhere") or given.get("staged") or given.get("backend")
        if place in (*PLACES[1:], "docker") and not item.get_closest_marker("places"):
            rows[key := (item.path, item.originalname, place)] += 1
            if rows[key] % 3 != 1:
                yield item


@pytest.hookimpl(tryfirst=True)  # Before `-k`, which would shift the rows.
def pytest_collection_modifyitems(config, items):
    if not LONG:
        left_out = {*filter(_is_long, items), *_repeats(items)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # Those with a time limit of their own take longest. Last, they would leave a core idle.
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("as_root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture(scope="session")
def warm(machine_cache):
    with closing(Warm(machine_cache)) as made:
        yield made


@pytest.fixture(scope="session")
def machine_cache(tmp_path_factory):
    """What fumehood caches about the machine is made once, as it is for a user.

    `support/machine_cache.py` lends it to commands that start cold.
    """
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        for name, shared in {
            "bubblewrap.backend.SystemCopies": lambda _: SystemCopies(cache),
            "bubblewrap.backend.compiled_filter": lambda _: compiled_filter(cache),
            "docker.backend.refuse_links": lambda *a: refuse_links(*a[:-1], cache),
        }.items():
            patch.setattr(f"fumehood.sandbox.{name}", shared)
        patch.setenv(VARIABLE, str(cache))
        yield cache


@pytest.fixture(scope="session")
def lone_authority(tmp_path_factory):
    """In place of the machine's, which no test needs, and which each TLS client is slow to load."""
    return make_certificates(tmp_path_factory.mktemp("authority"))[0]


@pytest.fixture
def hood(tmp_path, monkeypatch, warm, machine_cache, lone_authority):
    """A workspace, a home folder and a state of the test's own."""
    made = Hood(tmp_path, warm)
    for name in list(os.environ):
        if name.startswith(
            ("FUMEHOOD_", "OPENAI_", "ANTHROPIC_", "GIT_", "XDG_", "VIRTUAL_ENV", "DBUS_")
        ) or re.match(r"(?i).*_proxy$|PIP_|UV_|npm_config_|CARGO_|GO[A-Z]+$|MAVEN_|NETRC", name):
            monkeypatch.delenv(name)
    for name in READ_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))
    # No test may have the default image pulled. `docker` gives a daemon to those that need one.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-daemon")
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


@pytest.fixture(scope="session")
def image():
    """In CI, a machine with no Docker fails."""
    environment = os.environ | {"DOCKER_HOST": DOCKER_HOST}
    made = subprocess.run(
        [PROJECT / "scripts/image"], capture_output=True, text=True, env=environment
    )
    if made.returncode and not os.environ.get("CI"):
        pytest.skip(f"no Docker image can be had: {made.stderr}")
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


@pytest.fixture
def docker(image, hood, monkeypatch):
    """`hood` on Docker. It must leave nothing there but the private homes, which then go too."""
    monkeypatch.setenv("DOCKER_HOST", DOCKER_HOST)
    monkeypatch.setenv("FUMEHOOD_BACKEND", "docker")
    monkeypatch.setenv("FUMEHOOD_IMAGE", image)
    yield hood
    hood.close()
    homes = [os.readlink(link) for link in hood.base.glob("*/homes/*/volume*")]
    if homes:
        subprocess.run(["docker", "volume", "rm", *homes], capture_output=True)
    assert list(hood.state.glob("containers/*")) == []


def _place(request, hood, monkeypatch):
    backend, hood.stage = request.param.split("-")
    hood.backend = backend
    if backend == "docker":
        request.getfixturevalue("docker")
    elif (
        hood.stage == "overlay"
        and not os.environ.get("CI")
        and not request.getfixturevalue("has_overlay")
    ):
        pytest.skip("this bubblewrap has no --overlay")
    monkeypatch.setenv("FUMEHOOD_STAGE", hood.stage)
    return hood


@pytest.fixture
def staged(request, hood, monkeypatch):
    """`hood`, once for each kind of stage. Neither may fall back on the other."""
    return _place(request, hood, monkeypatch)


@pytest.fixture(params=PLACES)
def anywhere(request, hood, monkeypatch):
    """`hood`, on each backend with each kind of stage."""
    return _place(request, hood, monkeypatch)


@pytest.fixture(params=["bwrap", "docker"])
def backend(request, hood):
    """`hood` on each backend, for what no stage has a part in."""
    return request.getfixturevalue("docker") if request.param == "docker" else hood


@pytest.fixture
def net(hood, monkeypatch):
    """Servers on loopback, names that lead to them, and an encrypted store."""
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "a test's password")
    monkeypatch.setattr("fumehood.credentials.encrypted._COST", 1 << 8)  # The file records it.
    with Network(hood) as network:
        monkeypatch.setenv("SSL_CERT_FILE", str(network.authority))
        yield network
