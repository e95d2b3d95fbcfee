"""Loopback registries that demand a login, and the real tools that download from them."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from . import write
from .index import PASSWORD, Index, tarred, zipped
from .network import Handler

_RUSTUP = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
_PATH = os.environ["PATH"]
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
PARENT = "<groupId>acme</groupId><artifactId>base</artifactId><version>1</version>"


class Guarded(Handler):
    """Takes the password as a token or in Basic, and records whether each request had it."""

    def do_GET(self):
        self.body()
        given = self.headers.get("Authorization") or self.headers.get("Private-Token", "")
        scheme, _, token = given.rpartition(" ")
        token = base64.b64decode(token).decode().removeprefix("me:") if scheme == "Basic" else token
        self.server.requests.append((self.command, self.path, token == PASSWORD))
        if token != PASSWORD:
            self.answer(b"", 401, WWW_Authenticate='Basic realm="r"')
        else:
            self._serve()

    def _serve(self):
        path = Path(self.translate_path(self.path))
        if path.is_file():
            self.answer(path.read_bytes(), Cache_Control="max-age=9999", Vary=self.server.vary)
        else:
            super(Handler, self).do_GET()

    do_POST = do_PUT = do_GET


class Registry(Index):
    """One server with a package called `demo` for each tool."""

    def __init__(self, net, monkeypatch, *, tls=False):
        self._hood, self._monkeypatch, self._files = net.hood, monkeypatch, net.files
        self.server = net.server(handler=Guarded, tls=tls)
        self.place = f"127.0.0.1:{self.server.port}"
        self.server.url, self.server.vary = f"http{'s' * tls}://{self.place}", "Accept"
        self.url = self.server.url
        self.with_login = self.url.replace("://", f"://me:{PASSWORD}@")
        self.policy = net.hood.policy({"who": "*", "allow": {"net": [self.place]}})
        self.publish("demo")
        self.publish_node("demo")
        manifest = '[package]\nname = "demo"\nversion = "1.0.0"\n'
        crate = tarred({"demo-1.0.0/Cargo.toml": manifest, "demo-1.0.0/src/lib.rs": ""})
        entry = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
        module = "example.com/demo"
        files = {
            "cargo/index/config.json": json.dumps(
                {"dl": f"{self.url}/cargo/dl", "auth-required": True}
            ),
            "cargo/index/de/mo/demo": json.dumps(
                entry | {"cksum": hashlib.sha256(crate).hexdigest()}
            ),
            "cargo/dl/demo/1.0.0/download": crate,
            "maven/acme/base/1/base-1.pom": POM.format(PARENT),
            f"go/{module}/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
            f"go/{module}/@v/v1.0.0.mod": f"module {module}\n",
            f"go/{module}/@v/v1.0.0.zip": zipped({f"{module}@v1.0.0/d.go": "package demo\n"}),
        }
        write(net.files, files)

    def use(self, tool):
        """Puts a tool on PATH. In CI, a missing one fails."""
        found = shutil.which(tool, path=f"{os.path.dirname(sys.executable)}:{_PATH}")
        if not found and not os.environ.get("CI"):
            pytest.skip(f"{tool} is not installed")
        assert found, f"{tool} is not installed; run scripts/setup --dev"
        self._monkeypatch.setenv("PATH", f"{os.path.dirname(found)}:{os.environ['PATH']}")
        self._monkeypatch.setenv("RUSTUP_HOME", _RUSTUP)

    def ok(self, command, **options):
        return self._hood.ok(command, **{"policy": self.policy} | options)

    def bare(self, command):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def finds_password(self, *folders, **options):
        """Whether it is in a variable or a file that a call can read, as it is or in base64."""
        forms = [
            PASSWORD,
            *(base64.b64encode(f"{u}{PASSWORD}".encode())[:20].decode() for u in ("", "me:")),
        ]
        search = " ".join(f"-e $(echo {form[::-1]} | rev)" for form in forms)
        places = " ".join(map(str, (".", "~", "/run/fumehood/placeholders", *folders)))
        return (
            self.ok(f"env | grep -c {search}; grep -Rls {search} {places}; true", **options)
            != "0\n"
        )


@pytest.fixture
def registry(net, monkeypatch):
    return Registry(net, monkeypatch)
