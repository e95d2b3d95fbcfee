import pytest

from fumehood.policy.patterns import commands
from support.rules import file_of, verdict

NO_PUSH = file_of({"who": "*", "deny": {"run": ["git push"]}})
LISTED = file_of({"who": "*", "only": {"run": ["cd *", "git:*", "echo"]}})


@pytest.mark.parametrize(
    "line",
    [
        "git push",
        "git   push origin main",
        "cd x && git push",
        "true | git push &",
        "echo $(git push)",
        'echo "`git push`"',
        "if true; then git push; fi",
        "f() { git push; }",
        "X=1 git push",
        "/usr/bin/git push",
        "'git' \"pu\"sh",
        "g\\it push",
        "git >log push",
        "cd x && git 2>log push",
        "env -u A B=1 timeout 5 nohup git push",
        "bash -lc 'cd x; git push'",
        "sh -c \"sh -c 'git push'\"",
        "eval git push",
        "cat <<END\n$(git push)\nEND",
    ],
)
def test_a_denied_command_is_found_wherever_it_stands(line):
    assert verdict(NO_PUSH, "agent", "run", line) == "deny"


@pytest.mark.parametrize(
    "line",
    ["git pushy", "echo git push", "echo 'a; git push'", "# git push", "cat <<'E'\ngit push\nE"],
)
def test_text_is_not_a_command(line):
    assert verdict(NO_PUSH, "agent", "run", line) == "allow"


@pytest.mark.parametrize(
    "line", ["$X push", "$(echo git) push", "git push 'open", "eval " * 20 + "x"]
)
def test_what_cannot_be_told_is_not_simply_allowed(line):
    assert verdict(NO_PUSH, "agent", "run", line) != "allow"
    assert verdict(LISTED, "agent", "run", line) == "deny"
    assert verdict([], "agent", "run", line) == "allow"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cd x && git status", "allow"),
        ("sh -c 'cd x && git status'", "allow"),
        ("git", "allow"),
        ("cd x && ls", "deny"),
        ("echo $(ls)", "deny"),
        ("./git status", "deny"),
        ("./sh -c 'git status'", "deny"),
        ("sh script.sh -c git", "deny"),
    ],
)
def test_each_part_is_judged(line, expected):
    assert verdict(LISTED, "agent", "run", line) == expected


def test_deep_nesting_does_not_exhaust_the_stack():
    assert verdict(NO_PUSH, "agent", "run", "( " * 3000 + "git push" + " )" * 3000) == "deny"


@pytest.mark.parametrize("unit", ["a|", "<<E\n", "a=(", "a&&"])
def test_a_line_that_is_too_slow_to_parse_is_asked_about(monkeypatch, unit):
    monkeypatch.setattr(commands, "MAX_SECONDS", 0.05)
    assert verdict(NO_PUSH, "agent", "run", f"{unit * 30_000}a") == "ask"


def test_a_long_word_is_read_whole():
    word = "aé😀" * 2000
    assert [c.words for c in commands.commands_of(f"echo '{word}' b; ls")] == [
        ("echo", word, "b"),
        ("ls",),
    ]


# For each pattern: the lines that it restricts, and those that it leaves alone.
SPELLINGS = {
    "git push": (
        ["git -C . push", "git -c a.b=c push", "git --no-pager -C a --git-dir x push -u", "git -C stash push",
         "git --git-dir=x push", "/usr/lib/git-core/git-push", "git -c alias.p=push p", "git -c alias.P='push -f' p",
         "git -c alias.a=b -c alias.b=push a", "git -c 'alias.p=!cd x && git -C . push' p", "git submodule foreach git push",
         "timeout --signal KILL 5 git -C . push", "env --chdir x A=1 git push", "find . -exec git push ';'", "flock x git push"],
        ["git commit -m push", "git stash push", "git log --grep push", "git --no-pager stash push", "git -C push status",
         "git -c alias.p=push status", "git -c alias.p=p p", "git help push", "env echo git push", "find git push"],
    ),
    "git reset --hard": (
        ["git reset HEAD~1 --hard", "git -C . reset -q --hard", "git reset --har"],
        ["git reset HEAD~1", "git reset -- --hard", "git reset --soft", "git log reset --hard", "git reset --help"],
    ),
    "git push --force": (
        ["git push origin main -f", "git push -uf", "git push --force-with-lease=a", "git push origin +main"],
        ["git push origin main", "git push --follow-tags", "git fetch --force"],
    ),
    "git pull": (
        ["sh <<E\ngit pull\nE", "cd a && sudo bash -eo pipefail <<'E' | tee x\nls\ngit pull $a\nE", "bash -s a <<< 'git pull'", "taskset 1 git pull"],
        ["cat <<E\ngit pull\nE", "sh a.sh <<E\ngit pull\nE", "sh -c cat <<< 'git pull'"],
    ),
    "curl -X POST": (["curl -XPOST a", "curl a -sXPOST", "curl --request=POST a"], ["curl -XGET a", "curl -XGET --data=POST a"]),
    "docker push": (["docker image push a", "docker -c b image push a"], ["docker image ls push"]),
    "git commit -n": (["git commit -anm x"], ["git commit -m -n", "git commit -mnew"]),
    "rm -rf": (
        ["rm -r -f a", "rm -fr a", "rm a -Rvf", "rm --recursive --force a", "rm --rec -f a", "busybox rm -fr a"],
        ["rm -r a", "rm -f a", "rm -f -- -r", "git rm -rf a"],
    ),
    "rm -rf /": (["rm -fr a /"], ["rm -rf /tmp/a"]),
    "twine upload": (
        ["python -m twine upload", "python3.11 -I -W ignore -mtwine upload a", "uvx twine@6 upload", "uv run --with twine twine upload",
         "uv tool run twine upload", "pipx run twine upload", "poetry run python -m twine --no-color upload"],
        ["python -m twine check upload", "python a.py -m twine upload", "uv add twine upload", "python -m"],
    ),
    "cargo publish": (
        ["cargo +nightly publish", "cargo --color never publish", "cargo -v publish", "rustup run nightly cargo publish"],
        ["cargo test publish", "cargo +nightly test publish", "cargo -q test publish"],
    ),
    "npm publish": (["npm -w a publish", "npm pub", "npx npm publish"], ["npm run publish", "npm --silent run publish"]),
    "pip3 install": (["pip install a", "python -m pip -q install a"], ["pip list"]),
    "Git push": (["git push"], ["git pull"]),
    "find -delete": (["find . -name a -delete"], ["find . -depth -type l -ls"]),
    "kubectl delete ns *prod*": (["kubectl -n a delete --wait ns my-prod"], ["kubectl delete ns test"]),
}  # fmt: skip


@pytest.mark.parametrize("pattern", SPELLINGS)
def test_a_restriction_sees_through_options_and_an_allow_does_not(pattern):
    others = [f"other{number} run" for number in range(30)]  # So many that they are indexed.
    caught, spared = SPELLINGS[pattern]
    for effect in ("deny", "ask"):
        file = file_of({"who": "*", effect: {"run": [pattern, *others]}})
        found = {line: verdict(file, "agent", "run", line) for line in caught + spared}
        assert found == dict.fromkeys(caught, effect) | dict.fromkeys(spared, "allow")
    listed = file_of({"who": "*", "only": {"run": [pattern]}})
    assert {verdict(listed, "agent", "run", line) for line in caught} == {"deny"}


def test_endless_wrappers_and_options_take_bounded_work():
    assert verdict(NO_PUSH, "agent", "run", "git " + "-c a=b " * 1900 + "push") == "deny"
    assert verdict(NO_PUSH, "agent", "run", "npx -a " * 1900 + "ls") == "allow"
