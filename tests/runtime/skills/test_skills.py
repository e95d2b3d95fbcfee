import os

import pytest

from fumehood import FumehoodError, list_skills, load_skill
from support import write

CLEAN = "---\nname: s\ndescription: Does it.\n---\nThe body.\n"


def load(hood, text, name="SKILL.md"):
    write(hood.base / "s", {name: text})
    return load_skill(hood.base / "s")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n\n" + CLEAN.replace("---\n", "--- \n\n"),
        CLEAN.replace("name", "Name"),
    ],
)
def test_as_people_save_it(hood, text):
    skill = load(hood, text)
    assert (skill.name, skill.description, skill.body, skill.warnings) == (
        "s",
        "Does it.",
        "The body.",
        (),
    )


@pytest.mark.parametrize(
    ("head", "name", "description", "warning"),
    [
        (
            "name: s\ndescription: Use when: testing",
            "s",
            "Use when: testing",
            "line 3 is not valid YAML",
        ),
        (
            "name: s\ndescription: [Beta] Use: a\n  and b",
            "s",
            "[Beta] Use: a and b",
            "not valid YAML",
        ),
        ("name: other\ndescription: d", "other", "d", "not that of its folder"),
        ('name: "My Skill*"\ndescription: d', "my-skill", "d", "it goes by my-skill"),
        ("description: d", "s", "d", "no name"),
        ("name: s\ndescription: " + "x" * 1100, "s", "x" * 1100, "1,100 characters"),
        ("name: s\ndescription: d\nmetadata: {a: {b: [c]}}", "s", "d", "metadata"),
    ],
)
def test_what_breaks_the_format_loads_with_a_warning(hood, head, name, description, warning):
    skill = load(hood, f"---\n{head}\n---\n")
    assert (skill.name, skill.description, warning in skill.warnings[0]) == (
        name,
        description,
        True,
    )


def test_lower_case_and_links(hood):
    assert "should be called SKILL.md" in load(hood, CLEAN, "skill.md").warnings[0]
    write(
        hood.home,
        {
            "real/elsewhere.md": CLEAN.replace("name: s", "name: linked"),
            ".claude/skills/.system/dot/SKILL.md": "---\nname: dot\n---\n",
        },
    )
    (hood.home / "real/SKILL.md").symlink_to("elsewhere.md")
    (hood.home / ".claude/skills/linked").symlink_to(hood.home / "real")
    (hood.home / ".claude/skills/loop").symlink_to(".")
    assert [entry.name for entry in list_skills()] == ["dot", "linked"]
    assert hood.ok("echo $SKILL_DIR; ls $SKILL_DIR", skill="linked").split() == [
        str(hood.home / "real"),
        "SKILL.md",
        "elsewhere.md",
    ]


@pytest.mark.parametrize(
    "value",
    [
        "Read Bash(git:*) Bash(a b)",
        "Read, Bash(git *),Bash(a b)",
        '[Read, "Bash(git:*)", Bash(a b)]',
        "\n  - Read\n  - Bash(git *)\n  - Bash(a  b)",
    ],
)
def test_allowed_tools_has_one_meaning_and_grants_nothing(hood, value):
    skill = load(hood, f"---\nname: s\nallowed-tools: {value}\n---\n")
    assert skill.allowed_tools == ("Read", "Bash(git *)", "Bash(a b)")
    assert hood.call("touch a", skill=skill.folder).outcome == "held"


def test_a_clash_has_one_winner_everywhere_and_is_reported(hood):
    write(hood.home, {".agents/skills/s/SKILL.md": CLEAN})
    hood.write({".claude/skills/s/SKILL.md": CLEAN})
    winner = str(hood.home / ".agents/skills/s")
    done = hood.cli("exec", "--skill", "S", "sh", "-c", "echo $SKILL_DIR")
    assert (done.stdout.strip(), hood.json("skill", "show", "s")["source"]) == (winner, winner)
    assert f"is not used: {hood.ws}/.claude/skills/s" in done.stderr
    assert [entry["shadowed_by"] for entry in hood.json("skill", "list")] == [None, winner]
    assert "clash" in hood.cli("skill", "list").stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# Just prose", "SKILL.md:1: it must start with"),
        ("---\nname: s\n", "never closed"),
        ('---\nname: s\ndescription: "open\n---\n', "SKILL.md:3: this is not valid YAML"),
        ("---\nname: [a]\n---\n", "`name` must be text"),
        ("---\n- a\n---\n", "expected lines"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "x" * 2**20, "at most 1 MiB"),
    ],
)
def test_a_skill_that_cannot_be_parsed_is_listed_with_its_error(hood, text, cause):
    write(hood.state, {"skills/bad/SKILL.md": text})
    (entry,) = list_skills()
    assert (entry.name, cause in entry.error) == ("bad", True)
    with pytest.raises(FumehoodError, match=cause):
        load_skill("bad")


def test_a_fifo_does_not_hang_the_loader(hood):
    write(hood.base / "s", {})
    os.mkfifo(hood.base / "s/SKILL.md")
    with pytest.raises(FumehoodError, match="not a file"):
        load_skill(hood.base / "s")


def test_an_installed_skill_sees_its_own_folder_of_the_state_and_its_allows_count(staged):
    write(
        staged.state,
        {"skills/s/SKILL.md": CLEAN, "skills/t/SKILL.md": CLEAN.replace("name: s", "name: t")},
    )
    staged.policy({"who": "skill:s", "allow": {"write": ["**"]}}, name="state/policy.yaml")
    assert staged.ok(
        "ls $SKILL_DIR/.. $SKILL_DIR/../.. | xargs -n1 basename; touch a", skill="s"
    ).split() == ["..:", "s", "..:", "skills"]


@pytest.mark.parametrize(
    "command",
    [
        ["python", "scripts/x.py", "in.txt"],
        ["python3", "-u", "./scripts/x.py", "in.txt"],
        ["scripts/x.py", "in.txt"],
        ["scripts/shebang", "in.txt"],
        ["python", "-m", "scripts.x", "in.txt"],
        ["sh", "-c", "true && python scripts/x.py in.txt"],
        "echo é >/dev/null; A=1 timeout 9 python 'scripts/x.py' in.txt | cat",
        '"$SKILL_DIR"/scripts/x.py in.txt',
        "python -c 'import library; print(library.read(\"in.txt\"))'",
    ],
)
def test_a_script_runs_as_its_skill_writes_it(hood, command):
    script = "import sys, library; print(library.read(sys.argv[1]))"
    files = {"scripts/x.py": script, "scripts/shebang": f"#!/usr/bin/env python3\r\n{script}"}
    skill = hood.skill(
        files=files | {"library.py": "read = lambda p: open(p).read()", "in.txt": "skill's"}
    )
    hood.write({"in.txt": "workspace's"})
    assert hood.ok(command, skill=skill) == "workspace's\n"


def test_a_run_rule_is_matched_on_the_command_as_written(hood):
    skill = hood.skill(files={"scripts/x.py": "print(1)"})
    policy = hood.policy({"who": "*", "only": {"run": ["python scripts/x.py"]}})
    assert hood.ok("python scripts/x.py", skill=skill, policy=policy) == "1\n"


def test_tmp_lasts_for_the_conversation(hood):
    conversation = hood.conversation(skill=hood.skill())
    path = conversation.call("f=$(mktemp); echo kept > $f; echo $f").stdout.decode().strip()
    assert (conversation.call(["cat", path]).stdout, os.path.exists(path)) == (b"kept\n", False)


def test_another_name_than_its_folders_slips_no_deny_and_gains_no_allow(hood):
    skill = hood.skill("lint", {"SKILL.md": "---\nname: other\n---\n", ".git/x.sh": "unpinned"})
    policy = hood.policy(
        {"who": "skill:lint", "deny": {"read": ["notes"]}, "allow": {"write": ["a"]}}
    )
    hood.write({"notes": "CANARY"})
    result = hood.call("cat notes $SKILL_DIR/.git/x.sh; touch a", skill=skill, policy=policy)
    assert (result.stdout, result.outcome) == (b"", "held")


def test_a_script_with_a_nul_in_its_first_line_gets_a_sentence(hood):
    result = hood.call(["./x"], skill=hood.skill(files={"x": "#!/bin/sh\0x\n"}))
    assert (result.outcome, "NUL" in result.message) == ("invalid", True)
