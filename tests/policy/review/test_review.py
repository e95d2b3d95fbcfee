"""`policy diff`, `check` and `test`, the starting points and the schema."""

import json
import re
import shlex
from dataclasses import replace

import jsonschema
import pytest
import yaml
from hypothesis import given, settings, strategies as st

from fumehood import FumehoodError, init_policy, lint_policy, try_policy
from fumehood.policy import (
    STARTERS,
    Action,
    Chain,
    Layer,
    Limits,
    Policy,
    PolicyError,
    Subject,
    from_compiled,
    json_schema,
    parse_policy,
    starter_policy,
    to_compiled,
)
from fumehood.policy.files.models import FileModel, _keys_at
from fumehood.policy.review import compare, exact_pattern, lint, quoted
from fumehood.policy.review.containment import covers
from support import PROJECT, examples
from support.rules import CONTEXT, file_of, verdict
from support.team import NAMES, SAMPLES, actions, rules_about

EXAMPLE = PROJECT / "examples/team"
CHAINS = [
    Chain(others, depth)
    for depth in (0, 2)
    for others in [(), *((Subject(name, installed=True, chosen=True),) for name in NAMES)]
]


def team_of(*rules, **more):
    return file_of(*rules, layer=Layer.TEAM, **more)


def differences(old, new):
    return [(d.who, d.direction, d.sentence) for d in compare(old, new)]


@st.composite
def edits(draw):
    action = draw(actions)
    rule, locks = rules_about(action), st.sampled_from([[], [], [action]])
    shared, lock, one = draw(st.lists(rule, max_size=2)), draw(locks), draw(rule)
    # Mostly one rule that changes in one way, since that is where a mistake would hide.
    other, effect = draw(rule), next(k for k in one if k in ("allow", "ask", "deny", "only"))
    patterns = {effect: dict.fromkeys(one[effect], *list(other.values())[-1].values())}
    edited = draw(st.sampled_from([[one | patterns], [one | {"who": other["who"]}], [other], []]))
    files = [
        team_of(*shared, one, lock=lock),
        team_of(*shared, *edited, lock=draw(st.just(lock) | locks)),
    ]
    return action, files[:: draw(st.sampled_from([1, -1]))]


@settings(max_examples=examples(150))
@given(edits())
def test_diff_never_calls_a_loosening_safe(case):
    action, (old, new) = case
    suspects = [d.who.split()[0] for d in compare(old, new) if d.direction != "tighter"]
    patterns = [p for p in SAMPLES[action][0] if action == "read" or p[0] not in "/~"]
    for beside in ([], [file_of({"who": "*", "allow": {action: patterns}})]):
        before, after = (Policy([file, *beside], CONTEXT) for file in (old, new))
        for chain in CHAINS:
            if not any(
                re.fullmatch(s.replace("*", ".*"), n) for s in suspects for n in chain.names
            ):
                for target in SAMPLES[action][1]:
                    request = chain, Action(action), target
                    assert after.decide(*request).verdict >= before.decide(*request).verdict, (
                        request
                    )


def rule(**parts):
    return {"who": "skill:s", **parts}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (rule(deny={"write": ["src/**"]}), rule(deny={"write": ["**"]}), ["tighter"]),
        (rule(deny={"write": ["**"]}), rule(deny={"write": ["src/**"]}), ["looser"]),
        (rule(deny={"write": ["src"]}), rule(deny={"write": ["./src/**"]}), []),
        (rule(deny={"net": ["10.0.0.1"]}), rule(), ["looser"]),  # Another file could now allow it.
        (rule(deny={"net": ["*"]}), rule(deny={"net": ["*"]}, groups=["g"]), ["looser"]),
        (rule(ask={"net": ["a.example"]}), rule(deny={"net": ["*.example"]}), ["tighter"]),
        (rule(), rule(ask={"net": ["a.example"]}), ["tighter"]),
        (rule(), rule(ask={"net": ["10.0.0.1"]}), ["looser", "tighter"]),
        (rule(allow={"write": ["**"]}), rule(allow={"write": ["docs/**"]}), ["tighter"]),
        (rule(allow={"write": ["**"]}), rule(allow={"write": [".env"]}), ["looser", "tighter"]),
        # Spelt out, the name may lead to a private network.
        (
            rule(allow={"net": ["*.example"]}),
            rule(allow={"net": ["a.example"]}),
            ["unknown", "tighter"],
        ),
        (
            rule(only={"net": ["*"]}, allow={"net": ["a.example"]}),
            rule(only={"net": ["*", "a.example"]}),
            ["unknown"],
        ),
        (rule(only={"secret": ["A", "B"]}), rule(only={"secret": ["A"]}), ["tighter"] * 2),
        (rule(only={"secret": ["A"]}), rule(only={"secret": ["A*"]}), ["looser"] * 2),
        (
            rule(ask={"secret": ["*"]}, always=False),
            rule(ask={"secret": ["*"]}, always="1h"),
            ["looser"],
        ),
        (rule(ask={"secret": ["*"]}), rule(ask={"secret": ["*"]}, expires="1h"), ["tighter"]),
        (rule(limits={"seconds": 5}), rule(limits={"seconds": 6}), ["looser"]),
        (rule(), rule(limits={"seconds": 7200}), ["looser"]),
        (rule(), rule(limits={"seconds": 60}, max_depth=1), ["tighter"] * 2),
        (rule(), rule(env=["KEY"]), ["looser"]),
        (rule(sandbox={"backend": "docker"}), rule(), ["looser"]),
        (rule(sandbox={"image": "a"}), rule(sandbox={"image": "b"}), ["unknown"] * 2),
        (rule(), rule(sandbox={"runtime": "runsc"}), ["unknown", "tighter"]),
    ],
)
def test_diff_tells_which_way_a_rule_went(old, new, expected):
    assert [direction for _, direction, _ in differences(team_of(old), team_of(new))] == expected


def test_diff_speaks_of_each_member_and_of_pins_locks_and_notify():
    roles, allow = {"r": ["skill:a", "skill:b"]}, {"who": "skill:c", "allow": {"write": ["x/**"]}}
    old = team_of(
        {"who": "role:r", "deny": {"net": ["*"]}},
        allow,
        roles=roles,
        lock=["secret"],
        skills={"a": {"source": "/a"}},
    )
    new = team_of(
        {"who": "skill:a", "deny": {"net": ["*"]}},
        allow,
        skills={"c": {"source": "/c"}},
        notify={"command": ["x"]},
    )
    assert differences(old, new) == [
        ("*", "looser", "secret is no longer locked, so other files and answers can allow it"),
        ("*", "unknown", "`notify` has changed, and it acts outside every sandbox"),
        ("skill:a", "looser", "is no longer pinned to /a"),
        ("skill:b", "looser", "no longer denies net *"),
        ("skill:c", "looser", "now gets what this file allows it even where it is not installed"),
        ("skill:c", "tighter", "is now pinned to /c"),
    ]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([rule(allow={"write": ["a/b"]}), {"who": "*", "deny": {"write": ["a"]}}], "denies it"),
        ([rule(allow={"run": ["git push"]}, ask={"run": ["git"]})], "an ask comes first"),
        ([rule(ask={"write": ["src/**"]}, only={"write": ["docs/**"]})], "outside the `only`"),
        ([rule(ask={"net": ["192.168.*"]})], "cover a private address"),
        ([rule(depth="<0", deny={"net": ["*"]})], "leaves nobody"),
        ([rule(users=[], deny={"net": ["*"]})], "leaves nobody"),
        ([rule(deny={"net": []})], "no effect"),
        ([rule(ask={"net": ["*"]}, expires="30d")], "only shortens the usual 7 days"),
        ([rule(allow={"secret": ["X"]})], "pin it under `skills`"),
        ([{"who": "skill:acme-*", "allow": {"net": ["a.example"]}}], "a stranger can take"),
        ([{"who": "skill:pinned", "allow": {"net": ["a.example"]}}], None),
        ([rule(allow={"write": ["a/**"]}), rule(depth=1, deny={"write": ["a"]})], None),
        ([rule(ask={"write": ["**/*.md"]}, only={"write": ["docs/**"]})], None),
    ],
)
def test_check_warns_of_idle_rules_and_unpinned_names(rules, words):
    found = lint([file_of(*rules, skills={"pinned": {"source": "/p"}})], 7 * 86400)
    assert [words in warning.sentence for warning in found] == [True] * bool(words)


def test_check_warns_of_what_a_lock_or_the_lack_of_trust_makes_idle():
    team = team_of({"who": "*", "ask": {"secret": ["A*"]}}, lock=["secret"])
    own = file_of({"who": "agent", "ask": {"secret": ["AB", "C"]}}, layer=Layer.USER)
    project = file_of({"who": "agent", "allow": {"write": ["a"]}}, layer=Layer.PROJECT)
    assert [warning.sentence for warning in lint([team, own, project], 1e9)] == [
        "`ask secret C` can never apply to agent: /team.yaml:1 locks secret, and the team's file has no rule for this",
        "what this rule allows does not count until `fumehood trust` pins the file",
    ]


def test_the_example_passes_the_commit_hooks_and_fails_them_once_it_is_loosened(hood):
    hood.write({file.name: file.read_text() for file in EXAMPLE.glob("*.yaml")})
    check, test = yaml.safe_load((PROJECT / ".pre-commit-hooks.yaml").read_text())
    files = [name for name in sorted(hood.snapshot()) if re.search(check["files"], name)]
    hooks = [[*shlex.split(check["entry"])[1:], *files], shlex.split(test["entry"])[1:]]
    assert [(done.returncode, done.stdout) for done in (hood.cli(*hook) for hook in hooks)] == [
        (0, "policy.yaml: valid, 7 rules\n"),
        (0, "26 passed, 0 failed\n"),
    ]
    hood.write(
        {
            "policy.yaml": hood.read("policy.yaml").replace(
                'deny: {net: ["*"]}', 'allow: {net: ["10.*"]}'
            )
        }
    )
    checked, tested = (hood.cli(*hook) for hook in hooks)
    assert (checked.returncode, tested.returncode) == (1, 1)
    assert (
        "policy.test.yaml:18: skill:run-tests net pypi.org: expected deny, got allow"
        in tested.stdout
    )
    compared = hood.cli("policy", "diff", "--check", EXAMPLE / "policy.yaml", "policy.yaml")
    assert (compared.returncode, compared.stdout.split()[:2]) == (1, ["skill:run-tests", "looser"])


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("[]", ":2: `tests`"),
        ("[{who: agent}]", ":2: this test expects nothing"),
        ("[{who: agent, alow: {}}]", ":2: unknown key 'alow'; did you mean 'allow'?"),
        ("[{who: lint, deny: {read: a}}]", ":2: 'lint' is not a subject"),
        ("\n- who: agent\n  deny:\n    net: ['a b c']", ":5: 'a b c' is not of the form"),
        ("[{who: agent, deny: {read: a}}]\nfiles: {user: absent}", "absent: cannot read"),
    ],
)
def test_a_bad_file_of_tests_never_passes(hood, tests, cause):
    hood.write({"policy.yaml": "version: 1", "policy.test.yaml": f"version: 1\ntests: {tests}"})
    with pytest.raises(FumehoodError, match=re.escape(cause)):
        try_policy()


@pytest.mark.parametrize("name", STARTERS)
def test_each_starting_point_is_clean_as_the_users_and_as_the_teams(hood, name):
    for team in (False, True):
        assert lint_policy(init_policy(template=name, team=team)) == []
    jsonschema.validate(yaml.safe_load(hood.read("policy.yaml")), json.loads(json_schema()))


def test_the_starting_points_differ_as_their_names_say():
    files = [
        parse_policy(starter_policy(n, team=True).encode(), n, Layer.TEAM) for n in STARTERS[1:]
    ]
    requests = [
        ("agent", "net", "pypi.org"),
        ("skill:s", "net", "a.example"),
        ("skill:s", "write", "a"),
    ]
    assert [[verdict(file, *request) for request in requests] for file in files] == [
        ["allow", "ask", "ask"],
        ["ask", "deny", "ask"],
        ["allow", "deny", "deny"],
    ]


FULL = {
    "version": 1,
    "skills": {"a": {"source": "/a", "digest": "0" * 64}},
    "plugins": {"p": {"source": "/p"}},
    "mcp": {"m": {"digest": "0" * 64}},
    "roles": {"r": ["skill:a"]},
    "lock": ["net", "env", "model", "skills"],
    "notify": {"command": ["x", "y"], "webhook": "https://a.example/x"},
    "rules": [
        {
            "who": "role:r", "why": "w", "depth": "<2", "users": ["u"], "groups": [], "env": "E",
            "allow": {action: ["*"] for action in Action}, "ask": {"net": "a.example"},
            "deny": {"run": ["x"]}, "only": {"tool": []}, "always": False, "expires": "1d", "approver": "other",
            "limits": {"seconds": 1.5, "memory": "1GiB", "processes": 2, "disk": 9, "output": "1 MB"},
            "max_depth": 0, "sandbox": {"backend": "docker", "image": "a/b:1", "runtime": "runsc"},
        }
    ],
}  # fmt: skip


def test_the_json_schema_and_the_parser_know_the_same_keys_and_refuse_alike():
    validator = jsonschema.Draft7Validator(json.loads(json_schema()))
    validator.check_schema(validator.schema)
    validator.validate(json.loads(json.dumps(FULL)))
    validator.validate(yaml.safe_load((EXAMPLE / "policy.yaml").read_text()))
    (full,) = FULL["rules"]
    places = {
        (): FULL,
        ("rules",): full,
        ("notify",): FULL["notify"],
        ("skills",): FULL["skills"]["a"],
    }
    places |= {("rules", key): full[key] for key in ("limits", "sandbox")}
    assert [sorted(_keys_at(FileModel, steps)) for steps in places] == list(
        map(sorted, places.values())
    )
    for wrong in [
        {"who": "lint"}, {"whom": "x"}, {"ask": {"read": ["a"]}}, {"deny": {"fly": ["a"]}}, {"always": False},
        {"ask": {"net": "*"}, "expires": 5}, {"sandbox": {"backend": "bwrap"}}, {"sandbox": {"image": "-x"}},
        {"limits": {"seconds": 0}}, {"depth": "deep"}, {"approver": "other"}, {"ask": {"net": "*"}, "approver": "bob"},
    ]:  # fmt: skip
        assert not validator.is_valid({"version": 1, "rules": [rule(**wrong)]}), wrong
        with pytest.raises(PolicyError):
            file_of(rule(**wrong))


def test_a_compiled_file_is_the_parsed_one_and_fits_nothing_else():
    data = json.dumps(FULL).encode()
    file = parse_policy(data, "p", Layer.TEAM)
    compiled = to_compiled(file)
    assert from_compiled(compiled, data, "p", Layer.TEAM) == file
    no_limit = replace(file, rules=(replace(file.rules[0], limits=Limits(seconds=0)),))
    for arguments in [
        (compiled, data + b" ", "p", Layer.TEAM),
        (compiled, data, "q", Layer.TEAM),
        (compiled, data, "p", Layer.USER),
        (compiled[:-9], data, "p", Layer.TEAM),
        (to_compiled(no_limit), data, "p", Layer.TEAM),
    ]:
        assert from_compiled(*arguments) is None


@pytest.mark.parametrize(
    "path",
    [
        "a b ",
        "app/[id]/x",
        "what?",
        "~/x",
        "$x",
        "!x",
        '"x"',
        "a\nb: c",
        "é😀\u202e",
        "# x",
        "a!",
        "a-",
        "a^",
        "a[",
        "a",
    ],
)
def test_a_drafted_pattern_matches_its_own_path_alone(path):
    pattern = quoted(exact_pattern(Action.WRITE, path))
    text = f"version: 1\nrules: [{{who: '*', allow: {{write: [{pattern}]}}}}]"
    policy, chain = Policy([parse_policy(text.encode(), "p", Layer.USER)], CONTEXT), CHAINS[1]
    others = ["app/i/x", "whatx", "x", path[:-1] or "b", f"{path}/below"]
    assert [
        p for p in (path, *others) if not policy.decide_change(chain, Action.WRITE, p).verdict
    ] == [path]


def test_no_pattern_is_drafted_from_a_wildcard():
    assert [exact_pattern(Action.WRITE, "**"), exact_pattern(Action.NET, "*.example:443")] == [
        None
    ] * 2


def test_a_restriction_is_covered_only_by_one_that_sees_through_as_much():
    for wide, narrow, expected in (
        ("git", "git push", True),
        ("git push", "git push --force", True),
        ("git -C", "git -C . push", True),
        ("git push -*", "git push -f", False),  # It misses `git push origin -f`.
    ):
        assert covers(Action.RUN, "deny", wide, "deny", narrow) is expected, (wide, narrow)
    assert covers(Action.RUN, "allow", "git push -*", "allow", "git push -f")
    assert not covers(Action.READ, "deny", "[a]/**", "deny", "a/**")  # It misses `A/b`.
