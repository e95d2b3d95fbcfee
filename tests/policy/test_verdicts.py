import pytest

from fumehood.policy import Action, Basis, Chain, Decision, Layer, Limits, Policy, Subject, Verdict
from support.rules import CONTEXT, chain_of, file_of, verdict

EXAMPLE = file_of(
    {"who": "role:reviewers", "deny": {"write": ["**"]}, "why": "A review never changes code."},
    {"who": "skill:run-tests", "only": {"write": ["reports/**/*.xml"]}, "deny": {"net": ["*"]}},
    {
        "who": "skill:triage",
        "groups": ["staff"],
        "allow": {"net": ["GET api.github.com/repos/acme/**"], "secret": ["GITHUB_TOKEN"]},
        "ask": {"net": ["POST api.github.com/**"]},
    },
    {"who": "skill:triage", "groups": ["admins"], "allow": {"write": ["**"]}},
    {"who": "plugin:research", "allow": {"spawn": ["*"]}, "max_depth": 2},
    {"who": "*", "depth": ">=2", "deny": {"secret": ["*"]}},
    roles={"reviewers": ["skill:code-review", "role:linters"], "linters": ["skill:lint*"]},
)


@pytest.mark.parametrize(
    ("who", "action", "target", "depth", "expected"),
    [
        ("skill:code-review", "write", "src/app.py", 0, "deny"),
        ("skill:code-review", "delete", "src/app.py", 0, "deny"),
        ("skill:code-review", "read", "src/app.py", 0, "allow"),
        ("skill:lint-css", "write", ".hidden", 0, "deny"),
        ("skill:run-tests", "write", "reports/a.xml", 0, "allow"),
        ("skill:run-tests", "write", "reports/x/y/a.xml", 0, "allow"),
        ("skill:run-tests", "write", "reports/a.txt", 0, "deny"),
        ("skill:run-tests", "write", "reports/../a.xml", 0, "deny"),
        ("skill:run-tests", "delete", "reports/a.xml", 0, "ask"),
        ("skill:run-tests", "delete", "a.py", 0, "deny"),
        ("skill:run-tests", "net", "127.0.0.1:9", 0, "deny"),
        ("skill:triage", "net", "GET api.github.com/repos/acme/x/issues", 0, "allow"),
        ("skill:triage", "net", "GET api.github.com/repos/acme/%2e%2e/other", 0, "ask"),
        ("skill:triage", "net", "GET api.github.com:8443/repos/acme/x", 0, "ask"),
        ("skill:triage", "net", "POST api.github.com/repos/acme/x", 0, "ask"),
        ("skill:triage", "secret", "GITHUB_TOKEN", 1, "allow"),
        ("skill:triage", "secret", "GITHUB_TOKEN", 2, "deny"),
        ("skill:triage", "write", "a", 0, "ask"),
        ("plugin:research", "spawn", "helper", 1, "allow"),
        ("plugin:research", "spawn", "helper", 2, "deny"),
        ("skill:triage,skill:run-tests", "net", "GET api.github.com/repos/acme/x", 0, "deny"),
    ],
)
def test_the_documented_example(who, action, target, depth, expected):
    assert verdict(EXAMPLE, who, action, target, depth=depth) == expected


@pytest.mark.parametrize(
    ("action", "target", "for_agent", "for_skill"),
    [
        ("read", "a.txt", "allow", "allow"),
        ("read", "~/notes", "deny", "deny"),
        ("read", "../ws2/a", "deny", "deny"),
        ("write", "a.txt", "allow", "ask"),
        ("write", "/etc/x", "deny", "deny"),
        ("delete", "a.txt", "allow", "ask"),
        ("run", "rm -rf x", "allow", "allow"),
        ("net", "example.com", "ask", "ask"),
        *(
            ("net", host, "deny", "deny")
            for host in ("localhost", "10.0.0.1", "169.254.1.1", "0x7f.1", "[::ffff:127.0.0.1]:80")
        ),
        ("secret", "X", "ask", "ask"),
        ("tool", "shell", "allow", "allow"),
        ("tool", "server/thing", "ask", "ask"),
        ("spawn", "helper", "allow", "ask"),
        ("memory", "write:skill:s", "allow", "allow"),
        ("memory", "read:core", "allow", "deny"),
    ],
)
def test_defaults(action, target, for_agent, for_skill):
    assert [verdict([], who, action, target) for who in ("agent", "skill:s")] == [
        for_agent,
        for_skill,
    ]


def test_the_agent_spawns_to_depth_two():
    assert [verdict([], "agent", "spawn", "x", depth=d) for d in range(3)] == [
        "allow",
        "allow",
        "deny",
    ]


def test_a_decision_names_its_rule():
    decision = Policy([EXAMPLE], CONTEXT).decide(chain_of("skill:lint"), Action.WRITE, "a.py")
    why = "A review never changes code."
    assert decision == Decision(
        Verdict.DENY, "skill:lint", Action.WRITE, "a.py", Basis.DENY, "/given.yaml:1", why, False
    )


WIDE = file_of({"who": "*", "allow": {"read": ["**"], "write": ["**"], "delete": ["**"]}})


@pytest.mark.parametrize(
    ("expected", "paths"),
    [
        (
            "deny",
            ".env a/.env .env.local .ENV a/id_rsa tls/server.key key.pem .aws/credentials .npmrc "
            "a/.ssh/config .env/prod .env/prod/db",
        ),
        (
            "ask",
            ".git/config .git/hooks/pre-commit a/.git a/.git/config .GIT/config .git/info/exclude "
            ".git/objects/info/alternates .git/rebase-merge/git-rebase-todo .git/commondir "
            ".git/modules/m/config .git/modules/a/refs/config .git/modules/a/refs/hooks/x x.pth "
            ".git/worktrees/w/gitdir .git/refs/x/.git/config .fumehood/policy.yaml .envrc HEAD "
            ".vscode/tasks.json .github/workflows/ci.yml .claude/settings.json .agents/skills/x/y",
        ),
        (
            "allow",
            ".env.example .env/bin/python env.py v/lib/site-packages/certifi/cacert.pem id_rsa.pub "
            ".git/index .git/HEAD .git/refs/heads/config .git/logs/HEAD .git/objects/ab/cdef "
            ".git/COMMIT_EDITMSG .git/modules/m/index .git/worktrees/w/HEAD .gitignore",
        ),
    ],
)
def test_no_wildcard_lifts_the_built_in_lists(expected, paths):
    for action in ("write", "delete"):
        found = {path: verdict(WIDE, "skill:s", action, path) for path in paths.split()}
        assert found == dict.fromkeys(found, expected)


@pytest.mark.parametrize(
    ("pattern", "action", "path", "expected"),
    [
        (".env", "read", ".env", "allow"),
        ("**/.env", "read", "a/.env", "allow"),
        (".env", "read", "a/.env", "deny"),
        (".e*", "read", ".env", "deny"),
        ("config", "read", "config/.env", "deny"),
        ("~/.aws/config", "read", "~/.aws/config", "allow"),
        ("~/**", "read", "~/.aws/config", "deny"),
        (".git/config", "write", ".git/config", "allow"),
        (".git/**", "write", ".git/config", "ask"),
        (".git", "write", ".git/config", "ask"),
    ],
)
def test_only_a_rule_that_names_the_path_lifts_them(pattern, action, path, expected):
    assert (
        verdict(file_of({"who": "*", "allow": {action: [pattern]}}), "agent", action, path)
        == expected
    )


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("*.md", ["a.md", ".md", "a\nb.md"], ["d/a.md", "a.mdx"]),
        ("d/*", ["d/a", "d/.a"], ["d/e/a", "dd/a"]),
        ("**/x", ["x", "a/.b/x", "x/inside"], ["ax"]),
        ("a/**/b/**/c", ["a/b/c", "a/b/x/b/y/c"], ["a/c/b"]),
        ("**.py", ["a.py", "d/a.py"], ["a.pyi"]),
        ("./docs/", ["docs", "docs/a/b"], ["docs2"]),
        ("app/[id]/*", ["app/[id]/page", "app/i/page"], ["app/x/page"]),
        ("/ws/a/**", ["a/b"], ["b/a"]),
        ("*a" * 30 + "b", ["a" * 30 + "b"], ["a" * 200]),
    ],
)
def test_path_globs(pattern, matched, unmatched):
    file = file_of({"who": "*", "deny": {"write": [pattern]}})
    found = [
        path for path in matched + unmatched if verdict(file, "agent", "write", path) == "deny"
    ]
    assert found == matched


def test_a_net_wildcard_covers_private_addresses_and_any_port_only_in_a_deny():
    allows = file_of({"who": "*", "allow": {"net": ["*", "127.0.0.1:8000"]}})
    targets = ["a.example", "a.example:80", "a.example:22", "192.168.0.1", "127.0.0.1:8000"]
    expected = ["allow", "allow", "ask", "deny", "allow"]
    assert [verdict(allows, "agent", "net", target) for target in targets] == expected
    denies = [allows, file_of({"who": "*", "deny": {"net": ["*.example"]}})]
    assert [verdict(denies, "agent", "net", t) for t in ("A.b.Example.:22", "example")] == [
        "deny",
        "allow",
    ]


def test_the_agents_defaults_bind_only_a_skill_that_the_model_chose():
    file = file_of({"who": "skill:*", "allow": {"net": ["a.example"]}})
    assert verdict(file, "skill:s", "net", "a.example", chosen=True) == "allow"
    assert verdict(file, "skill:s", "net", "a.example", chosen=False) == "ask"
    own_rule = file_of({"who": "agent", "ask": {"net": ["*"]}})
    assert verdict([file, own_rule], "skill:s", "net", "a.example", chosen=True) == "ask"


@pytest.mark.parametrize("who", ["skill:s", "role:r"])
def test_a_name_is_not_an_identity(who):
    def decide(layer, subject, **more):
        rule = {"who": who, "allow": {"write": ["**"]}}
        return verdict(
            file_of(rule, layer=layer, roles={"r": ["skill:s"]}, **more),
            Chain((subject,)),
            "write",
            "a",
        )

    stranger = Subject("skill:s", "/skills/s", "sha256:" + "1" * 64, chosen=True)
    assert decide(Layer.USER, stranger) == "ask"
    assert decide(Layer.GIVEN, stranger) == "allow"
    assert decide(Layer.USER, Subject("skill:s", installed=True)) == "allow"
    assert decide(Layer.USER, stranger, skills={"s": {"source": "/skills/s"}}) == "allow"
    assert decide(Layer.USER, stranger, skills={"s": {"digest": "2" * 64}}) == "ask"


def test_a_project_file_only_tightens():
    rule = {"who": "*", "allow": {"write": ["**"], "read": [".env"]}, "deny": {"write": ["x"]}}
    file = file_of(rule, layer=Layer.PROJECT)
    asked = [("write", "a"), ("read", ".env"), ("write", "x")]
    assert [verdict(file, "skill:s", *request) for request in asked] == ["ask", "deny", "deny"]


def test_a_lock_leaves_only_what_the_team_speaks_of():
    team = file_of({"who": "*", "ask": {"secret": ["A"]}}, layer=Layer.TEAM, lock=["secret"])
    files = [team, file_of({"who": "*", "allow": {"secret": ["*"]}})]
    assert [verdict(files, "agent", "secret", name) for name in "AB"] == ["ask", "deny"]


def test_the_smallest_limit_holds():
    file = file_of(
        {"who": "agent", "limits": {"seconds": 30, "memory": "1GiB"}},
        {"who": "skill:*", "limits": {"seconds": 120, "memory": "500 MB", "processes": 8}},
    )
    assert Policy([file], CONTEXT).limits(chain_of("skill:s")) == Limits(30, 500_000_000, 8)
