"""A remote-tracking ref is judged like any other, unless the call can have fetched it."""

import subprocess

import pytest

FORGE = """set -e; echo PLANTED > .envrc; git add .envrc; tree=$(git write-tree); git rm -qf .envrc
git update-ref {} $(git commit-tree -p HEAD -m x $tree); {}""".format


@pytest.fixture
def cloned(hood, net):
    """The remotes `origin` and `folder` are ahead by a commit with an `.envrc`."""
    up = net.files / "up"
    hood.repository({"a": "1"}, up)
    script = f"""git clone -q {up} .; git remote set-url origin {net.tls.url}/files/up/.git
    git remote add folder ./copy.git; git remote add elsewhere git@elsewhere.test:x.git
    git remote add alias short:up/.git; git config --global url.{net.tls.url}/files/.insteadOf short:
    cd {up}; echo 1 > .envrc; git add -A; git commit -qm 2; git update-server-info
    git clone -q --bare --template= . {hood.ws}/copy.git"""
    subprocess.run(["bash", "-ec", script], cwd=hood.ws, check=True, capture_output=True)
    return net.conversation()


def test_one_that_the_call_cannot_have_fetched_is_judged(hood, cloned):
    for ref, more in (
        ("refs/remotes/origin/main", ""),
        ("refs/remotes/origin/main", "git pack-refs --all"),
        ("refs/remotes/folder/main", ""),
        ("refs/remotes/unknown/main", ""),
        ("refs/prefetch/remotes/origin/main", ""),
        ("refs/remotes/elsewhere/main", "git ls-remote origin"),
    ):
        result = cloned.call(FORGE(ref, more))
        assert (ref, more, result.status, result.outcome) == (ref, more, 0, "held")
    assert "+PLANTED" in hood.cli("approvals", "show", result.question).stdout


def test_a_fetch_raises_no_question_and_its_commits_stay_unjudged(hood, cloned):
    for script in ("fetch origin", "fetch folder", "fetch alias", "remote set-head origin main"):
        result = cloned.call(f"git {script}")
        assert (script, result.status, result.outcome) == (script, 0, "applied"), result.stderr
    for script in ("remote rename alias other", "remote add -f new short:up/.git"):
        result = cloned.call(f"git {script}")
        asked = {item.target for question in hood.records().questions() for item in question.items}
        assert (script, result.status, ".envrc" in asked) == (script, 0, False)
    assert cloned.call("git branch --no-track b origin/main").outcome == "held"
    assert cloned.call("git update-ref refs/remotes/elsewhere/main origin/main").outcome == "held"


def test_a_held_fetch_is_still_one_at_the_yes(hood, cloned):
    result = cloned.call("git fetch origin; echo x > .bashrc")
    assert hood.records().allow(result.question).outcome == "applied"
    assert hood.git("show", "origin/main:.envrc") == "1\n"
