"""A mistake in Docker's settings never leads to the local daemon."""

import hashlib
import json
import os

import pytest

from fumehood import FumehoodError
from support import write


def context(name, **endpoint):
    meta = {"Name": name, "Metadata": {}, "Endpoints": {"docker": endpoint}}
    return {
        f"contexts/meta/{hashlib.sha256(name.encode()).hexdigest()}/meta.json": json.dumps(meta)
    }


def test_a_context_that_cannot_be_used_is_an_error(docker, monkeypatch):
    host, folder = os.environ["DOCKER_HOST"], docker.home / ".docker"
    monkeypatch.delenv("DOCKER_HOST")
    write(folder, context("good", Host=host) | context("hostless"))
    docker.write(context("planted", Host=host))
    for variables, config, cause in [
        ({"DOCKER_CONTEXT": "planted"}, None, "no context 'planted'"),
        ({"DOCKER_CONTEXT": "good"}, None, ""),
        ({"DOCKER_CONTEXT": "goood"}, "{}", "no context 'goood', which DOCKER_CONTEXT names"),
        ({"DOCKER_CONTEXT": "goood", "DOCKER_HOST": host}, "{}", "no context 'goood'"),
        ({"DOCKER_CONTEXT": "hostless"}, "{}", "names no daemon"),
        ({"DOCKER_CONFIG": f"{folder}r"}, "{}", "which is no folder"),
        ({}, '{"currentContext": "goood"}', f"currentContext in {folder}/config.json"),
        ({}, '\ufeff{"currentcontext": "goood"}\r\n', "no context 'goood'"),
        ({}, '{"currentContext": "good",}', "config.json cannot be read"),
        ({}, '{"currentContext": 1}', "is not a name"),
        ({}, "[]", "is not a JSON object"),
        ({}, '{"currentContext": "good"}', ""),
    ]:
        if config is not None:
            write(folder, {"config.json": config})
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            if cause:
                with pytest.raises(FumehoodError, match=cause):
                    docker.call("true")
            else:
                docker.ok("true")
