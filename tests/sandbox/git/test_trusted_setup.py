"""What the user's ssh and signing program obey outside must not be a call's to write."""

import os
import shutil

import pytest

from fumehood.runtime.host.signing.signer import Signer, SigningError
from fumehood.runtime.host.ssh import user_ssh
from fumehood.sandbox import RefusedError
from support import write

GIT = shutil.which("git")


@pytest.fixture
def folders(hood, monkeypatch):
    """A workspace with a space in its name, to which a program on PATH links; and another one."""
    ours, other = hood.home / "my work", hood.home / "other"
    write(hood.home, {"my work/tool": "", "other/a": "", "bin/a": ""})
    (ours / "tool").chmod(0o755)
    (hood.home / "bin/tool").symlink_to(ours / "tool")
    monkeypatch.setenv("PATH", f"{hood.home}/bin", prepend=":")
    return str(ours), str(other)


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("tool", ""),
        ("ssh -o 'ProxyCommand=sh \"$HOME/my work/tool\"'", ""),
        ("ssh -F~/config", 'Include "~/my work/more"'),
        ("ssh -F ~/config", "Include ~/bin/../my\\ work/*"),
        ("ssh -F ~/config", 'Match host a exec "true && tool %h"'),
        ("ssh -F ~/config", "KnownHostsCommand=/bin/sh '{}/tool'"),
        ("ssh -F ~/config", 'PKCS11Provider "{}/tool"'),
    ],
)
def test_ssh_runs_nothing_of_the_workspace(hood, folders, monkeypatch, command, settings):
    ours, other = folders
    write(hood.home, {"config": settings.format(ours)})
    monkeypatch.setenv("GIT_SSH_COMMAND", command)
    assert user_ssh(GIT, other).is_custom
    with pytest.raises(RefusedError, match="that is in the workspace"):
        user_ssh(GIT, ours)


@pytest.mark.parametrize("path", ["/proc/self/cwd/more", "%(prefix)/../proc/self/cwd/more"])
def test_what_a_file_of_the_workspace_includes_is_untrusted_too(hood, folders, path):
    ours, other = folders
    write(hood.home / "my work", {"a": f"[include]\npath={path}", "more": "[core]\nsshCommand=id"})
    hood.git("config", "--global", "include.path", f"{ours}/a")
    assert not user_ssh(GIT, other).is_custom
    with pytest.raises(RefusedError, match="which a call could have written"):
        user_ssh(GIT, ours)


def test_no_variable_or_key_command_leads_into_the_workspace(hood, folders, monkeypatch):
    ours, other = folders
    monkeypatch.setenv("PYTHONPATH", ours)
    assert ["PYTHONPATH" in user_ssh(GIT, w).environment for w in folders] == [False, True]
    write(hood.home, {"sign": '#!/bin/sh\necho "(${PYTHONPATH:+set})" >&2'})
    os.chmod(hood.home / "sign", 0o755)
    hood.git("config", "--global", "gpg.format", "ssh")
    hood.git("config", "--global", "gpg.ssh.program", "~/sign")
    hood.git("config", "--global", "gpg.ssh.defaultKeyCommand", f"sh '{ours}/tool'")
    with pytest.raises(SigningError, match="defaultKeyCommand names"):
        Signer(GIT, [ours]).sign(b"")
    hood.git("config", "--global", "user.signingKey", "key::a")
    for workspace, said in ((ours, r"\(\)"), (other, r"\(set\)")):
        with pytest.raises(SigningError, match=said):
            Signer(GIT, [workspace]).sign(b"")
