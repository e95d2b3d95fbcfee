"""Sharing one verdict among many paths gives each the verdict that it would get alone."""

import os
from types import SimpleNamespace

from hypothesis import Phase, given, settings, strategies as st

from fumehood.policy import builtin
from fumehood.rollback import Change, Entry, Kind, Workspace
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.judging.path_verdicts import PathVerdicts
from support import examples

TABLES = (builtin.UNREADABLE, builtin.ALWAYS_ASKED, builtin.BYTECODE, builtin.TOOL_CACHES)
LISTED = sorted({glob.replace("**", "a/b").replace("*", "x") for t in TABLES for row in t for glob in row.globs.split()})  # fmt: skip
OTHERS = ["a", "b.md", "c.csv", "hooks", "aliased", "json.py", ".git/objects/ab", ".git/hooks", "x.\u212aey", "\u0130d_rsa"]  # fmt: skip
parts = st.sampled_from(LISTED) | st.sampled_from(OTHERS) | st.sampled_from(LISTED).map(str.upper)
paths = st.lists(parts | st.sampled_from(OTHERS[:3]), min_size=1, max_size=3).map("/".join)
sides = st.sampled_from([None, Entry(Kind.FILE, 0o644), Entry(Kind.FOLDER, 0o755)])
changes = st.builds(Change, paths, sides, sides).filter(
    lambda change: change.before or change.after
)
globs = st.lists(st.sampled_from(["a/**", "**/*.csv", "*.md", "a/*/b.md", "**", "a"]), max_size=2)
actions = st.fixed_dictionaries({}, optional=dict.fromkeys(["read", "write", "delete"], globs))
asks = st.fixed_dictionaries({}, optional=dict.fromkeys(["write", "delete"], globs))
rules = st.fixed_dictionaries({"who": st.just("*"), "allow": actions, "ask": asks, "deny": actions})


def test_a_shared_verdict_equals_the_paths_own(hood, monkeypatch):
    hood.repository({"aliased/x": ""})
    hood.git("config", "core.hooksPath", "a/hooks")
    os.symlink("aliased", ".vscode")
    state, shared = hood.records()._state, []

    def judged(policy, some):
        gate = hood.conversation(policy=policy)._gate
        files = Workspace(gate.root)
        report = SimpleNamespace(workspace=files, staged=files, changes=some)
        found = Call("id", "", gate.root, gate.chain(), gate.policies).judge(state, report)
        return found.changes, found.denials, found.asks

    @settings(max_examples=examples(25), phases=[Phase.generate])
    @given(rules, st.lists(changes, min_size=30, max_size=60, unique_by=lambda change: change.path))
    def check(rule, some):
        policy, key = hood.policy(rule), PathVerdicts.key
        with monkeypatch.context() as patch:
            patch.setattr(PathVerdicts, "key", lambda *a: shared.append(key(*a)) or shared[-1])
            quick = judged(policy, some)
            patch.setattr(PathVerdicts, "key", lambda *_: None)
            assert quick == judged(policy, some)

    check()
    assert any(shared)
