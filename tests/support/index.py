"""A package index on loopback, for pip and for npm, and the packages on it."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

from . import write
from .network import Handler

PASSWORD = "index-Canary-0123456789"
# A build backend with no requirements of its own, so that no build fetches setuptools.
_BACKEND = """
import shutil
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    {script}
    shutil.copy("{wheel}", wheel_directory)
    return "{wheel}"
"""


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(members, mode="w:gz"):
    """Each member is a name with its content, or with the fields of its header."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for key, value in content.items():
                    setattr(member, key, value)
                archive.addfile(member)
            else:
                raw = content if isinstance(content, bytes) else content.encode()
                member.size = len(raw)
                archive.addfile(member, io.BytesIO(raw))
    return data.getvalue()


class Guarded(Handler):
    """Serves files, to those who know the password if the server has one."""

    def do_GET(self):
        self.server.requests.append({"method": self.command, "path": self.path})
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        given = base64.b64decode(given).decode() if scheme == "Basic" else f"me:{given}"
        if self.server.password and given != f"me:{self.server.password}":
            self.answer(b"", 401)
        else:
            super(Handler, self).do_GET()

    do_POST = do_GET


class Index:
    def __init__(self, net, monkeypatch):
        self._files, self.server = net.files, net.server(handler=Guarded)
        self.server.password = ""
        self.url = f"{self.server.url}/pypi/simple"
        for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "PIP_NO_INDEX", "PIP_CONFIG_FILE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_INDEX_URL", self.url)
        monkeypatch.setenv("npm_config_registry", f"{self.server.url}/npm/")

    def wheel(self, name, version="1.0"):
        """Its module has `VERSION`, and its program prints that."""
        info = f"{name}-{version}.dist-info"
        files = {
            f"{name}.py": f"VERSION = '{version}'\ndef main(): print(VERSION)\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name}-tool = {name}:main\n",
            f"{info}/RECORD": "",
        }
        return f"{name}-{version}-py3-none-any.whl", zipped(files)

    def publish(self, name, version="1.0", *, setup=None):
        """With `setup`, it is a source package whose build runs that Python."""
        file, data = self.wheel(name, version)
        if setup:
            top = f"{name}-{version}"
            system = '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n'
            backend = _BACKEND.format(script=f"exec({setup!r}, {{}})", wheel=file)
            files = {"pyproject.toml": system, "b.py": backend, file: data}
            file, data = f"{top}.tar.gz", tarred({f"{top}/{n}": c for n, c in files.items()})
        write(
            self._files, {f"pypi/simple/{name}/{file}": data}
        )  # The folder's listing links to it.

    def publish_node(self, name):
        manifest = {"name": name, "version": "1.0.0", "main": "i.js"}
        data = tarred(
            {"package/package.json": json.dumps(manifest), "package/i.js": "module.exports = 'one'"}
        )
        dist = {"tarball": f"{self.server.url}/npm/t.tgz", "shasum": hashlib.sha1(data).hexdigest()}
        listing = {
            "name": name,
            "dist-tags": {"latest": "1.0.0"},
            "versions": {"1.0.0": manifest | {"dist": dist}},
        }
        write(self._files, {f"npm/{name}": json.dumps(listing), "npm/t.tgz": data})
