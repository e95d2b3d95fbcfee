"""Small images, a registry that serves one, and a daemon's socket seen from afar."""

import gzip
import hashlib
import io
import json
import os
import socket
import socketserver
import subprocess
import tarfile
import threading

from .network import Handler, pump

HELLO = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    FILE *file = fopen(words[1], "w");
    printf("%s %s\n", getenv("FROM_IMAGE"), file ? "written" : "refused");
}
"""


def docker_says(*arguments, **options):
    return subprocess.check_output(["docker", *map(str, arguments)], **options).decode().strip()


def bare_layer(folder, links=()):
    """A system of one static program: no shell, no C library, not even /etc."""
    subprocess.run(
        ["cc", "-static", "-x", "c", "-", "-o", folder / "hello"], input=HELLO.encode(), check=True
    )
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add(folder / "hello", "bin/hello")
        for name, target in dict(links).items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    return layer.getvalue()


def registry_of(layer, settings):
    """A handler that serves one image by the distribution API, under any name."""

    def described(kind, blob):
        return {
            "mediaType": f"application/vnd.docker.{kind}",
            "size": len(blob),
            "digest": digest(blob),
        }

    def digest(blob):
        return f"sha256:{hashlib.sha256(blob).hexdigest()}"

    machine = docker_says("version", "-f", "{{.Server.Arch}}")
    root = {"type": "layers", "diff_ids": [digest(layer)]}
    config = json.dumps(
        {"os": "linux", "architecture": machine, "rootfs": root, "config": settings}
    ).encode()
    packed, kind = gzip.compress(layer), "application/vnd.docker.distribution.manifest.v2+json"
    parts = {
        "config": described("container.image.v1+json", config),
        "layers": [described("image.rootfs.diff.tar.gzip", packed)],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": kind, **parts}).encode()
    blobs = {digest(blob): blob for blob in (config, packed, manifest)} | {"1": manifest, "": b"{}"}

    class Registry(Handler):
        def do_GET(self):
            blob = blobs.get(self.path.rpartition("/")[2])
            self.answer(blob or b"", 200 if blob else 404, Content_Type=kind, Connection="close")

        do_HEAD = do_GET

    return Registry


class Afar(socketserver.ThreadingTCPServer):
    """The daemon at a TCP address, with a record of all that it was sent."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.url, self.sent = f"tcp://127.0.0.1:{self.server_address[1]}", bytearray()
        self._socket_file = os.environ["DOCKER_HOST"].removeprefix("unix://")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, near, _):
        with socket.socket(socket.AF_UNIX) as far:
            far.connect(self._socket_file)
            back = threading.Thread(target=pump, args=(far, near), daemon=True)
            back.start()
            pump(near, far, self.sent.extend)
            back.join()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()
