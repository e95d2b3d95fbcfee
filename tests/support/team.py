"""A team's folder of a test's own, and policies drawn at random."""

import subprocess

from hypothesis import strategies as st

from fumehood.policy import Chain, Subject
from fumehood.runtime.state import policies


def team_folder(hood, monkeypatch, *rules, **more):
    """In place of /etc/fumehood, for this process. Only root's files pass as the team's."""
    folder = hood.base / "etc"
    folder.mkdir(mode=0o755, exist_ok=True)
    monkeypatch.setattr(policies, "TEAM_POLICY", str(folder / "policy.yaml"))
    if rules or more:
        hood.policy(*rules, name="etc/policy.yaml", **more).chmod(0o644)
    return folder


def ssh_key(path):
    """Makes a key, and returns its line for an allowed-signers file."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return f"{path.name}@example.com {path.with_suffix('.pub').read_text()}"


_GLOBS = ["**", "*", "d/**", "d", "d/*", "**/*.md", "**/e/**", "d/?", ".env", "a", ".git/config"]
_PATHS = ["a", "d/a", "d/e/b.md", "b.md", ".env", "d/.env", ".git/config"]
# For each action: patterns, and targets.
SAMPLES = {
    "read": ([*_GLOBS, "~/**", "~/e/x", "/opt/**"], [*_PATHS, "~/e/x", "~/.ssh/k", "/opt/a"]),
    "write": (_GLOBS, _PATHS),
    "delete": (_GLOBS, _PATHS),
    "run": (
        ["*", "git", "git push", "* push", "sh", "ls *"],
        ["git push", "git log", "./git push", "ls; git log", "$X", "sh -c ls", "hg push"],
    ),
    "net": (
        ["*", "*.example", "a.example", "a.example:22", "*:*", "POST a.example/**", "a.example/x/**", "10.0.0.1", "localhost", "*localhost"],
        ["a.example", "b.example:80", "a.example:22", "POST a.example/y", "a.example/x/1", "a.example/X/1", "10.0.0.1", "127.0.0.1"],
    ),
    "secret": (
        ["*", "A*", "AB", "C", "*@a.example", "A*@*.example", "AB@a.example:22", "C@*:*", "*@localhost"],
        ["AB", "AC", "C", "AB@a.example", "AB@a.example:22", "AC@b.example", "C@127.0.0.1:22"],
    ),
    "model": (
        ["*", "*.example", "a.example", "a.example:22", "*:22", "localhost", "10.*"],
        ["a.example", "b.example:80", "a.example:22", "127.0.0.1", "localhost:22", "10.0.0.1"],
    ),
    "spawn": (["*", "x"], ["x", "y"]),
    "memory": (["*", "read:*", "write:core"], ["read:core", "write:core", "write:skill:a"]),
}  # fmt: skip
NAMES = ["skill:a", "skill:ab", "plugin:p"]
CONDITIONS = [{}, {}, {}, {"depth": ">=1"}, {"depth": "<2"}, {"users": ["u"]}, {"groups": ["x"]}]


def rules_about(action):
    effects = ["allow", "deny", "only"] + ["ask"] * (action != "read")
    patterns = SAMPLES[action][0]
    return st.builds(
        lambda who, condition, effect, act, texts: {"who": who, **condition, effect: {act: texts}},
        st.sampled_from(["*", "*", "agent", "skill:*", "skill:a*", *NAMES]),
        st.sampled_from(CONDITIONS),
        st.sampled_from(effects),
        st.sampled_from(["write", "delete"] if action == "delete" else [action]),
        st.lists(st.sampled_from(patterns), min_size=1, max_size=2),
    )


actions = st.sampled_from(sorted(SAMPLES))
subjects = st.builds(Subject, st.sampled_from(NAMES), installed=st.booleans(), chosen=st.booleans())
chains = st.builds(Chain, st.lists(subjects, max_size=2).map(tuple), st.integers(0, 2))
