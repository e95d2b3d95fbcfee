"""A machine that has pulled a policy never runs without it."""

import time

import pytest

from fumehood import FumehoodError, pull_policy, sign_policy
from fumehood.runtime.api.doctor.team import check_team_policy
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
        (lambda: installed.symlink_to("gone"), "cannot read.*until root restores it"),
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


def test_each_pull_is_audited(hood, installed):
    first = pull_policy()
    (hood.base / "policy.yaml").write_text("version: 1")
    with pytest.raises(FumehoodError, match="altered"):
        pull_policy()
    with pytest.raises(FumehoodError, match="cannot fetch"):
        pull_policy(hood.base / "absent")
    pulls = [entry for entry in hood.records().audit() if entry["event"] == "policy pull"]
    assert [(entry["outcome"], entry.get("serial")) for entry in pulls] == [
        ("installed", first.serial),
        ("unchanged", first.serial),
        ("refused", None),
        ("failed", None),
    ]
    assert (pulls[0]["signer"], pulls[2]["source"]) == (first.signer, f"{hood.base}/policy.yaml")
    assert "altered after it was signed" in pulls[2]["why"]


def test_the_serial_age_and_expiry_are_shown(installed, monkeypatch):
    serial, now = pull_policy().serial, time.time()
    (fresh,) = check_team_policy()
    assert (fresh.status, fresh.facts["serial"], fresh.facts["expired"]) == ("ok", serial, False)
    assert f"acme, serial {serial}" in fresh.detail
    assert "expires in 2 days" in fresh.detail
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now + 5 * 86400)
        (old,) = check_team_policy()
    assert (old.status, old.facts["expired"]) == ("warning", True)
    assert "5 days ago; last pulled 5 days ago; it expired 3 days ago" in old.detail
    installed.write_text("version: 1")
    assert "is not the policy that was pulled" in next(check_team_policy()).detail
    public = installed.with_name("installed.json")
    assert (public.stat().st_mode & 0o777, "origin" in public.read_text()) == (0o644, False)
