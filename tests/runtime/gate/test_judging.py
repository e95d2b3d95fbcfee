import os
import sys

import pytest

from support import write


def asked(hood, command, **options):
    result = hood.call(command, **options)
    assert (result.outcome, result.status) == ("held", 0), (result.summary(), result.stderr)
    return sorted({item.target for item in hood.records().question(result.question).items})


def link(hood, links):
    for name, target in links.items():
        (hood.ws / name).parent.mkdir(parents=True, exist_ok=True)
        (hood.ws / name).symlink_to(target)


def test_one_denied_change_refuses_them_all_and_says_why(hood):
    policy = hood.base / "p.yaml"
    policy.write_text(
        "version: 1\nrules:\n  - who: skill:review\n    deny: {write: [src/**]}\n"
        "    why: A review never changes code.\n"
    )
    script = "echo ok > notes; mkdir src; echo x > src/app.py"
    done = hood.cli("exec", "--skill", hood.skill("review"), "--policy", policy, "sh", "-c", script)
    assert (done.returncode, hood.snapshot()) == (77, {})
    assert done.stderr == (
        "fumehood: skill:review may not write src/app.py. Nothing was applied.\n"
        f'  rule  {policy}:3  "A review never changes code."\n'
        f"  see   fumehood policy explain skill:review write src/app.py --policy {policy}\n"
    )


def test_a_folder_takes_the_verdict_of_its_files(hood):
    options = {
        "skill": hood.skill(),
        "policy": hood.policy({"who": "*", "only": {"write": ["out/**/*.xml"]}}),
    }
    hood.ok("mkdir -p out/a; touch out/a/r.xml", **options)
    assert hood.call("mkdir out/empty", **options).outcome == "refused"
    assert hood.call("chmod 777 out; touch out/b.xml", **options).outcome == "refused"


def test_changes_of_a_failed_command_are_applied(hood):
    result = hood.call("touch a; exit 3")
    assert (result.outcome, result.exit_code, list(hood.snapshot())) == ("applied", 3, ["a"])


def test_more_than_a_hundred_deletions_are_asked_about(hood):
    hood.write(
        {
            f"{folder}/{n}": ""
            for folder, count in (("few", 100), ("many", 101))
            for n in range(count)
        }
    )
    hood.ok("rm -r few")
    assert len(asked(hood, "rm -r many")) == 101


def test_bytecode_never_lands_and_caches_only_where_they_are_allowed(hood):
    hood.write({"m.py": ""})
    script = "python3 -c 'import m'; mkdir -p .pytest_cache/v; echo 1 > .pytest_cache/v/x; ls"
    result = hood.call(script, skill=hood.skill())
    assert (result.outcome, result.stdout, list(hood.snapshot())) == (
        "applied",
        b"__pycache__\nm.py\n",
        ["m.py"],
    )
    hood.ok(script)
    assert sorted(hood.snapshot()) == [
        ".pytest_cache",
        ".pytest_cache/v",
        ".pytest_cache/v/x",
        "m.py",
    ]


def test_a_cache_goes_with_its_folder_and_a_move_into_one_is_asked_about(hood):
    hood.write({"pkg/__pycache__/m.pyc": "x", "pkg/m.py": "", "notes": "work"})
    hood.ok("rm -r pkg")
    assert list(hood.snapshot()) == ["notes"]
    assert asked(hood, "mv notes notes.pyc") == ["notes"]


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("ln -s /etc/passwd l", "l"),
        ("ln -s ../home l", "l"),
        ("ln -s /proc/self/root/usr l", "l"),
        ("ln -s . here; ln -s here/.. l", "l"),
        ("mkdir d; ln -s d/../a l", "l"),
        ("ln -s l l", "l"),
        ("ln -s .env l", "l"),
        ("ln -s .git/config l", "l"),
        ("mkdir d; ln -s d .github", ".github"),
        ("mkdir -p .git/logs; ln -s ../../a .git/logs/HEAD", ".git/logs/HEAD"),
    ],
)
def test_a_link_that_leads_out_or_to_something_delicate_is_asked_about(hood, script, path):
    assert path in asked(hood, script)


def test_a_link_within_the_workspace_or_the_toolchain_is_not(hood):
    hood.ok("mkdir -p d/e; ln -s ../../a d/e/l; ln -s /usr/bin/python3 p; ln -s p q; ln -s . here")
    hood.ok("touch a")


@pytest.mark.parametrize(
    ("links", "script", "path"),
    [
        ({".git/hooks/pre-commit": "../../c.sh"}, "echo x > c.sh", "c.sh"),
        (
            {".github": "ci"},
            "mkdir -p ci/workflows; touch ci/workflows/a.yml",
            "ci/workflows/a.yml",
        ),
        ({".git/hooks": "../hooks", "hooks/pre-commit": "../c.sh"}, "echo x > c.sh", "c.sh"),
        (
            {".git/hooks/pre-commit": "../../cur/c.sh", "cur": "v1"},
            "rm cur; mkdir cur; touch cur/c.sh",
            "cur",
        ),
        ({".envrc": "cur/rc"}, "mkdir v2; touch v2/rc; ln -s v2 cur", "cur"),
    ],
)
def test_what_the_host_runs_through_a_link_is_asked_about(hood, links, script, path):
    link(hood, links)
    assert path in asked(hood, script)


def test_a_rule_holds_under_every_name(hood):
    policy = hood.policy({"who": "*", "deny": {"write": ["data/prod.yaml", "out/prod.yaml"]}})
    hood.write({"store/prod.yaml": "a"})
    link(hood, {"data": "store"})
    result = hood.call("echo b > store/prod.yaml", policy=policy)
    assert (result.outcome, "also reached as data/prod.yaml" in result.summary()) == (
        "refused",
        True,
    )
    assert asked(hood, "mkdir r; touch r/prod.yaml; ln -s r out", policy=policy) == ["out"]
    hood.ok("touch store/other; ln -s store elsewhere", policy=policy)


@pytest.mark.parametrize(
    ("repository", "setting", "path"),
    [
        (".", ("core.hooksPath", "tools/hooks"), "tools/hooks/pre-commit"),
        (".", ("include.path", "../team.conf"), "team.conf"),
        (".", ("--global", "core.hooksPath", "h"), "h/pre-commit"),
        (".", ("filter.a.clean", "sh ./tools/clean.sh %f"), "tools/clean.sh"),
        ("app", ("core.hooksPath", "../hooks"), "hooks/pre-commit"),
    ],
)
def test_what_gits_settings_point_to_is_asked_about(hood, repository, setting, path):
    hood.repository({"a": ""}, hood.ws / repository)
    script = f"mkdir -p $(dirname {path}); echo '#' >> {path}"
    hood.ok(script)
    hood.git("config", *setting, cwd=hood.ws / repository)
    assert asked(hood, script) == [path]


def test_a_git_folder_by_another_name_is_guarded_all_the_same(hood):
    hood.git("init", "-q", "--separate-git-dir", ".bare")
    hood.git("init", "-q", "--bare", "r.git")
    hood.git("config", "remote.o.url", "https://me:CANARY@example.com/x")
    script = (
        "mkdir -p .bare/hooks r.git/hooks; touch .bare/hooks/pre-commit r.git/hooks/post-receive"
    )
    assert {".bare/hooks/pre-commit", "r.git/hooks/post-receive"} <= set(asked(hood, script))
    assert "CANARY" not in hood.ok("cat .bare/config")


def test_a_policy_file_in_the_workspace_is_asked_about(hood):
    policy = hood.policy({"who": "*", "allow": {"write": ["**"]}}, name="ws/rules.yaml")
    assert asked(hood, "echo >> rules.yaml", policy=policy) == ["rules.yaml"]


def test_no_module_of_the_workspace_is_imported_on_the_host(hood):
    plant = f'echo \'open("{hood.base}/ran", "w")\' >'
    for script in (f"{plant} click.py", f"{plant} msvcrt.py", "mkdir d; ln -s d fumehood"):
        assert hood.cli("exec", "sh", "-c", script, cold=True).returncode == 75
    assert hood.cli("exec", "sh", "-c", f"{plant} my_own_module.py", cold=True).returncode == 0
    hood.write(
        {"click.py": hood.read("my_own_module.py"), "casbin.py": hood.read("my_own_module.py")}
    )
    paths = os.pathsep.join([str(hood.ws), *filter(None, [os.environ.get("PYTHONPATH")])])
    planted = os.environ | {"PYTHONPATH": paths}
    assert hood.cli("exec", "touch", "a", env=planted, cold=True).returncode == 0
    assert not (hood.base / "ran").exists()
    os.spawnl(os.P_WAIT, sys.executable, sys.executable, "-c", "import click")
    assert (hood.base / "ran").exists()


def test_the_result_is_not_written_through_a_planted_link(hood):
    write(hood.home, {"file": "mine"})
    link(hood, {"result.json": hood.home / "file", "out": hood.home})
    assert hood.cli("exec", "--result", "result.json", "true").returncode == 0
    assert hood.cli("exec", "--result", "out/file", "true").returncode == 78
    assert ((hood.home / "file").read_text(), '"applied"' in hood.read("result.json")) == (
        "mine",
        True,
    )


def test_a_pinned_name_refuses_another_skill_and_lets_its_allows_count(hood):
    skill, rule = hood.skill(), {"who": "skill:helper", "allow": {"write": ["**"]}}
    hood.policy(rule, name="state/policy.yaml")
    result = hood.call("touch a", skill=skill)
    assert (result.outcome, "pin its skill" in result.summary()) == ("held", True)
    digest = hood.json("skill", "show", skill)["digest"]
    hood.policy(rule, name="state/policy.yaml", skills={"helper": {"digest": digest}})
    conversation = hood.conversation(skill=skill)
    assert conversation.call("touch a").outcome == "applied"
    write(skill, {"new.py": ""})
    result = conversation.call("touch b")
    assert (result.outcome, result.status, "pinned" in result.summary()) == ("refused", None, True)


def test_a_conversation_obeys_a_changed_policy_from_its_next_call(hood):
    conversation = hood.conversation()
    assert conversation.call("touch a").outcome == "applied"
    hood.policy({"who": "*", "deny": {"write": ["b"]}}, name="ws/.fumehood/policy.yaml")
    assert conversation.call("touch b").outcome == "refused"
    hood.write({".fumehood/policy.yaml": "version: ["})
    result = conversation.call("true")
    assert (result.outcome, result.status) == ("invalid", None)


def test_a_crowd_of_links_hides_no_name(hood):
    link(
        hood,
        {".github": "gh", "gh/workflows/ci.yml": "../../x.yml"}
        | {f"l{n}": "x.yml" for n in range(120)},
    )
    assert asked(hood, "touch x.yml") == ["x.yml"]
