"""No credential in a git folder is visible, and a call's edit of such a file keeps it."""

import pytest

from fumehood.sandbox.git.credentials import config_lines, scrubbed_text
from support import write

URL = "https://me:CANARY@example.com/x.git"
SETTINGS = [
    '[credential]\n\thelper = "!f() { echo username=me; echo password=CANARY; }; f"\n',
    '[credential "https://example.com"]\nhelper = !echo \\\n  CANARY\n',
    "[http] extraHeader = X-Key: CANARY\n",
    '[http "https://example.com/"]\r\n\tEXTRAHEADER = "AUTHORIZATION: \\\r\n basic CANARY"\r\n',
    "\ufeff[github]\ntoken=CANARY",
    "[core]\n# a comment that ends in \\\n[sendemail]\nsmtpPass = CANARY\n",
    "[http]\n# extraheader = CANARY\n",
    "[http]\nproxy = me:CANARY@proxy:80\n",
    "[http]\nproxy = socks5://me:CANARY@proxy:80\n",
    '[url "https://oauth2:CANARY@example.com/"]\ninsteadOf = https://example.com/\n',
    '[remote "o"]\npushurl = https://ghp_CANARY0123456@example.com/x\n',
    '[remote "o"]\nurl = https://example.com/x?private_token=CANARY\n',
    f'[branch "main"]\nremote = {URL}\n',
    f"[lfs]\nurl = {URL}/info/lfs\n",
    "[alias]\nup = !curl -H 'Authorization: Bearer CANARY' x\n",
    "[core]\nsshCommand = sshpass -p CANARY ssh\n",
]
PLAIN = """[core]
\tbare = false
[remote "origin"]
\turl = https://alice@example.com/0123456789abcdef0123456789abcdef.git
\tpushurl = git@example.com:x.git
[credential]
\thelper = cache --timeout 60
\tuseHttpPath = true
[branch "fix-token-0123456789abcdef01234567"]
\tmerge = refs/heads/fix-token-0123456789abcdef01234567
[user]
\tsigningkey = 0123456789ABCDEF0123456789ABCDEF01234567
"""
LOOK = "grep -rahs -e CANARY -e CONTROL .; git config -l | grep CANARY; git reflog | grep CANARY; :"


@pytest.mark.parametrize("text", SETTINGS)
def test_each_way_to_write_a_credential_in_a_config(text):
    lines = config_lines(text.encode())
    assert b"".join(line.real for line in lines) == text.encode()
    assert b"CANARY" not in b"".join(line.shown for line in lines)


def test_what_is_no_credential_stays():
    assert b"".join(line.shown for line in config_lines(PLAIN.encode())) == PLAIN.encode()
    hook = b'token = read_token()\ngrep -E "password=[a-z]+" "$1"\necho password=$PASSWORD\n'
    assert scrubbed_text(hook) == hook


def with_reflog(hood, *options):
    for step in (("init", "-q", "-b", "main", *options), ("commit", "--allow-empty", "-qm", "1")):
        hood.git(*step)
    hood.git("commit", "--allow-empty", "-qm", "2")
    hood.git("update-ref", "-m", f"pull {URL} main: Fast-forward", "HEAD", "HEAD~")


def test_none_is_visible_wherever_it_is(anywhere):
    with_reflog(anywhere)
    config = "[http]\n\textraHeader = X: CANARY\n"
    anywhere.git("config", "include.path", "../local.inc")
    anywhere.git("config", "includeIf.onbranch:main.path", "more")
    anywhere.git("config", "credential.helper", "store --file=kept")
    anywhere.git("config", "http.cookieFile", ".git/jar")
    anywhere.git("init", "-q", "--bare", "bare.git")
    anywhere.git("init", "-q", "nested")
    configs = (
        ".git/config.worktree .git/config.lock .git/config.bak .git/config~ .git/more local.inc "
        ".git/modules/a/b/config .git/worktrees/w/config.worktree bare.git/config nested/.git/config"
    )
    others = (
        ".git/FETCH_HEAD .git/MERGE_MSG .git/branches/o .git/remotes/o .git/lfs/logs/1.log kept "
        ".git/credentials .git/modules/a/logs/refs/heads/objects .git/hooks/post-merge"
    )
    anywhere.write(dict.fromkeys(configs.split(), config) | dict.fromkeys(others.split(), URL))
    anywhere.write({".git/jar": "CANARY", ".git/token": "CANARY0123456789abcdefgh\n"})
    anywhere.write({".git/deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\nCANARY\n"})
    anywhere.write({".git/description": "CONTROL\n"})
    before = anywhere.snapshot()
    result = anywhere.call(LOOK)
    assert (result.stdout, result.outcome, result.changes) == (b"CONTROL\n", "applied", ())
    assert anywhere.snapshot() == before


def test_git_works_on_scrubbed_files_and_they_keep_their_credentials(anywhere):
    with_reflog(anywhere)
    anywhere.git("remote", "add", "origin", URL)
    anywhere.git("config", "http.extraHeader", "X: CANARY")
    before = anywhere.snapshot()
    anywhere.ok("set -e; git commit --allow-empty -qm 3; git branch -m renamed")
    for log in ("HEAD", "renamed"):
        assert f"pull {URL} main" in anywhere.git("reflog", log)
        assert "commit: 3" in anywhere.git("reflog", log)
    result = anywhere.call("set -e; git config http.version HTTP/1.1; git remote rename origin up")
    assert anywhere.records().allow(result.question).outcome == "applied"
    values = [
        anywhere.git("config", k) for k in ("remote.up.url", "http.extraHeader", "http.version")
    ]
    assert values == [f"{URL}\n", "X: CANARY\n", "HTTP/1.1\n"]
    assert anywhere.ok(LOOK) == ""
    for _ in range(2):
        anywhere.records().undo()
    assert anywhere.snapshot() == before


def test_a_call_cannot_bring_one_into_sight_or_move_it(staged):
    with_reflog(staged)
    staged.git("config", "credential.helper", "!echo CANARY")
    staged.write({".env": "[a]\ntoken = 1\nb = CANARY\n"})
    for script in (
        "sed -i 's/^.credential.$/[other]/' .git/config",
        "git config include.path ../.env",
        "cp .git/config copy; cp .git/logs/HEAD log",
        "rm .git/HEAD",
    ):
        if question := staged.call(script).question:
            staged.records().allow(question)
        assert staged.ok(LOOK) == ""
        staged.records().undo()
    before = staged.snapshot()
    for script in ("mv .git moved", "mv .git/config c", "ln -sf ../c .git/config"):
        assert (staged.call(script).outcome, staged.snapshot()) == ("refused", before)


def test_an_edit_on_the_host_meanwhile_is_a_conflict(staged):
    with_reflog(staged)
    result = staged.call_during(
        "git commit --allow-empty -qm inside",
        lambda: staged.git("commit", "--allow-empty", "-qm", "outside"),
    )
    assert (result.outcome, "outside" in staged.git("reflog")) == ("held", True)


def test_the_reflog_of_a_reftable(hood):
    with_reflog(hood, "--ref-format=reftable")
    assert (
        hood.ok("git reflog --format=%gs -1")
        == "pull https://example.com/x.git main: Fast-forward" + " " * 10 + "\n"
    )
    hood.ok("git commit --allow-empty -qm 3")
    assert hood.git("log", "--format=%s") == "3\n1\n"


def test_a_repository_that_a_rule_shows(backend):
    other = backend.base / "other"
    backend.repository({"a": "CONTROL\n"}, other)
    write(other, {".git/config.worktree": "[github]\ntoken = CANARY\n", ".git/FETCH_HEAD": URL})
    policy = backend.policy({"who": "*", "allow": {"read": [f"{other}/**"]}})
    assert backend.ok(f"cd {other}; {LOOK}", policy=policy) == "CONTROL\n"


def test_a_long_branch_name_is_no_token(hood):
    hood.repository({"a": "1"})
    hood.git("switch", "-qc", branch := "issue-1234-a-rather-long-name")
    hood.git("bisect", "start")
    assert hood.ok("cat .git/BISECT_START") == f"{branch}\n"
