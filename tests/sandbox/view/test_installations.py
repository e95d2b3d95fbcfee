"""Hidden files in the installations that a PATH leads to."""

import os

from support import write


def test_a_key_below_the_top_of_an_installation_is_hidden(backend, monkeypatch):
    hidden = [
        ".pyenv/versions/3.12/.env",
        ".pyenv/versions/3.12/etc/ssl/private/server.key",
        ".pyenv/plugins/own/.netrc",
        "conda/envs/python3/.aws/credentials",
        "conda/bin/.env",
        "conda/lib/id_rsa",
    ]
    shown = ["conda/etc/settings", "conda/lib/python3.12/test/sample.pem"]
    write(backend.home, {".pyenv/shims/x": "", "conda/conda-meta/history": ""})
    write(backend.home, {path: f"{path}\n" for path in (*hidden, *shown)})
    folders = f"{backend.home}/.pyenv/shims:{backend.home}/conda/bin"
    monkeypatch.setenv("PATH", f"{folders}:{os.environ['PATH']}")
    line = f"cd {backend.home}; cat {' '.join((*hidden, *shown))}"
    assert backend.call(line).stdout.decode().split() == shown
