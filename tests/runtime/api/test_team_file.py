"""A machine that has pulled a policy never runs without it."""

import pytest

from fumehood import FumehoodError, pull_policy, sign_policy
from support.team import ssh_key, team_folder

pytestmark = pytest.mark.as_root


@pytest.fixture
def installed(hood, monkeypatch):
    folder, key = team_folder(hood, monkeypatch), hood.base / "admin"
    (folder / "allowed_signers").write_text(ssh_key(key))
    source = hood.policy({"who": "*", "deny": {"write": ["denied"]}})
    sign_policy(source, key, name="acme", valid_days=2)
    pull_policy(source)
    return folder / "policy.yaml"


def test_a_lost_team_file_stops_every_call_until_the_next_pull(hood, installed):
    running = hood.conversation()
    for damage, cause in [
        (lambda: None, "is missing.*pulled.json.*sudo fumehood policy pull"),
        (lambda: installed.write_text(""), "is empty.*sudo fumehood policy pull"),
        (lambda: installed.write_text("# rules\n"), "version: 1"),
        (lambda: installed.symlink_to("gone"), "cannot read"),
    ]:
        installed.unlink()
        damage()
        with pytest.raises(FumehoodError, match=cause) as caught:
            hood.call("touch denied")
        assert str(installed) in str(caught.value)
        assert running.call("touch denied").exit_code == 78
        assert pull_policy().changed
        assert running.call("touch denied").exit_code == 77
    installed.unlink()
    installed.with_name("pulled.json").unlink()
    assert running.call("touch denied").exit_code == 0
