import json
import os

import pytest

from fumehood import Answer, Conversation


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(HOME=str(home), FUMEHOOD_HOME=str(home / "state"))


@pytest.fixture(scope="session")
def shared(own_home, tmp_path_factory):
    """Under the default policy, with a yes to nothing but a symlink loop."""

    def ask(question, *_):
        return Answer(all("loop" in item.target for item in question.items))

    with Conversation(tmp_path_factory.mktemp("ws"), ask=ask) as conversation:
        yield conversation


@pytest.fixture
def guarded(tmp_path):
    """A workspace with a hidden, a locked and a reviewed file, and its policy file."""
    (workspace := tmp_path / "ws").mkdir()
    for name in (".env", "locked", "reviewed", "free"):
        (workspace / name).write_text("old\n")
    rule = {"who": "agent", "deny": {"write": ["locked"]}, "ask": {"write": ["reviewed"]}}
    rule["only"] = {"run": ["echo", "sleep", "touch"]}
    (policy := tmp_path / "policy.yaml").write_text(json.dumps({"version": 1, "rules": [rule]}))
    return workspace, policy
