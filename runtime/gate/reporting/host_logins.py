"""The command that lends a tool the login that it has on the host.

Guarantees: the commands are fixed text. A call's output only chooses among them, and none is run.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

_SCANNED_BYTES = 32_000
_NPM_LINE = "//registry.npmjs.org/:_authToken="
_HUB = "https://index.docker.io/v1/"


class HostLogin(NamedTuple):
    """A tool, how it says that it has no login, and the secret that gives it one."""

    tool: str
    complaint: bytes
    name: str
    options: str
    command: str


LOGINS = (
    HostLogin(
        "gh",
        rb"gh auth login|set the GH_TOKEN environment variable",
        "GH_TOKEN",
        "--host api.github.com --host uploads.github.com --host github.com",
        "gh auth token",
    ),
    HostLogin(
        "aws",
        rb"Unable to locate credentials|Could not load credentials from any providers",
        "AWS",
        "--aws --host '*.amazonaws.com'",
        "aws configure export-credentials",
    ),
    HostLogin(
        "gcloud",
        rb"You do not currently have an active account selected",
        "CLOUDSDK_AUTH_ACCESS_TOKEN",
        "--host '*.googleapis.com'",
        "gcloud auth print-access-token",
    ),
    HostLogin(
        "npm",
        rb"npm (?:ERR!|error) code (?:ENEEDAUTH|E401)",
        "NPM_TOKEN",
        f"--host registry.npmjs.org --file '~/.npmrc' --template '{_NPM_LINE}{{}}'",
        f'sed -n "s|^{_NPM_LINE}||p" ~/.npmrc',
    ),
    HostLogin(
        "docker",
        rb"may require 'docker login'|denied: requested access to the resource is denied",
        "DOCKER_LOGIN",
        "--host auth.docker.io --host registry-1.docker.io --form password --header authorization "
        "--file '~/.docker/config.json' "
        f"""--template '{{"auths":{{"{_HUB}":{{"username":"{{}}","password":"{{}}"}}}}}}'""",
        f'jq ".auths[\\"{_HUB}\\"]" ~/.docker/config.json',
    ),
)
_DOCKER_HELPERS = ("desktop", "pass", "secretservice")


def lending_hints(output: bytes, stored: Collection[str], home: str) -> Iterator[str]:
    """For a call that has failed. `stored` has the names of the secrets that exist."""
    text = re.sub(rb"\x1b\[[0-9;]*m", b"", output[-_SCANNED_BYTES:])  # Colours.
    for login in LOGINS:
        if login.name not in stored and re.search(login.complaint, text):
            command = (login.tool == "docker" and _docker_helper(home)) or login.command
            yield (
                f"{login.tool} has no login in a sandbox. To lend it yours, run outside: fumehood "
                f"secret set {login.name} {login.options} --from-command {shlex.quote(command)}"
            )


def _docker_helper(home: str) -> str | None:
    path = f"{home}/.docker/config.json"
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, errors="replace") as file:
        settings = file.read(1 << 20)
    used = (name for name in _DOCKER_HELPERS if re.search(f'"credsStore": *"{name}"', settings))
    return next((f"echo {_HUB} | docker-credential-{name} get" for name in used), None)
