"""The order of a diff, its diffstat, and the user's pager."""

import shlex

from support import FUMEHOOD, write
from support.terminal import Terminal


def stat(hood, *command):
    return [(row["id"], row["risk"]) for row in hood.json(*command, "--stat")]


def test_the_deletion_comes_first_everywhere(hood):
    hood.write({f"docs/{n:02}.md": f"{n}\nsame\n" for n in range(32)} | {"z.txt": "1\n2\n3\n"})
    hood.write({"m": "moves\n"})
    script = "sed -i '1s/$/!/' docs/*; rm z.txt; mv m n; echo x >y.sh; chmod +x y.sh; touch docs/CLAUDE.md"
    held = hood.call(script, skill=hood.skill())
    first = "(z.txt, docs/CLAUDE.md, y.sh and"
    rows = hood.json("approvals", "show", held.question, "--stat")
    assert [(r["id"], r["risk"], r["added"], r["removed"]) for r in rows[:6]] == [
        ("z.txt", "deletion", 0, 3),
        ("docs/CLAUDE.md", "host_runs", None, None),
        ("y.sh", "executable", 1, 0),
        ("m", "rename", 0, 1),
        ("n", "rename", 1, 0),
        ("docs/00.md", "ordinary", 1, 1),
    ]
    shown = hood.cli("approvals", "show", held.question).stdout
    opening, _, summary = shown.partition(f"Question {held.question}")
    assert "│ 37 files, 1 deleted, +34 -36 lines\n│ delete                  -3  z.txt\n" in opening
    assert opening.partition("--- ")[2].startswith("a/z.txt")
    assert summary.splitlines()[2] == "│   delete z.txt"
    assert "write docs/CLAUDE.md" in summary
    assert "  delete z.txt, write docs/CLAUDE.md, " in hood.cli("approvals", "list").stdout
    assert first in held.message
    assert first in hood.records().allow(held.question).message
    assert hood.json("diff", "--stat") == rows
    assert hood.cli("diff", "--stat").stdout.splitlines()[::37] == [
        "delete                  -3  z.txt",
        "37 files, 1 deleted, +34 -36 lines",
    ]


def test_a_renamed_folder_hides_no_deletion_and_a_rename_cannot_be_forged(hood):
    hood.write({f"a/{n}": f"{n}\n" for n in range(310)} | {"z": "is deleted\n"})
    held = hood.call("mv a b; echo X >c; touch -r b/7 c; mv c b/7; rm z", skill=hood.skill())
    rows = stat(hood, "approvals", "show", held.question)
    assert [path for path, risk in rows if risk == "deletion"] == ["z", "a/7"]
    assert "changes (z, " in held.message


def test_many_deletions_do_not_bury_what_the_host_runs(hood):
    hood.write({f"old/{n}": f"{n}\n" for n in range(150)})
    question = hood.call("rm -r old; echo sly >.envrc", skill=hood.skill()).question
    opening, _, rest = hood.cli("approvals", "show", question).stdout.partition("--- ")
    assert "and 145 more deleted\n│ host runs               +1  .envrc\n" in opening
    assert "write .envrc" in rest.partition("Question ")[2]


def test_a_generated_folder_is_one_row_unless_it_is_forged(hood):
    sources = {f"{top}/{n}.c": "old\n" for top in ("src", "vendor") for n in range(6)}
    hood.repository(sources | {"vendor/CACHEDIR.TAG": "", "Makefile": "", ".gitignore": "/build"})
    hood.write({f"untracked/{n}.c": "old\n" for n in range(6)})
    fill = "fill() { mkdir -p $1; for n in 0 1 2 3 4 5; do echo new >$1/$n.c; done; }"
    script = (
        f"{fill}; for d in env/lib web/node_modules/p out build src vendor untracked dist; do fill $d; done; "
        "touch {env,src,untracked}/pyvenv.cfg web/node_modules/p/package.json out/CMakeCache.txt "
        "env/lib/sly.pth env/lib/own.txt"
    )
    policy = hood.policy({"who": "*", "ask": {"write": ["**/own.txt"]}})
    question = hood.call(script, skill=hood.skill(), policy=policy).question
    rows = stat(hood, "approvals", "show", question)
    folded = [path for path, risk in rows if risk == "generated"]
    assert folded == ["build", "env", "out", "web/node_modules"]
    named = {path for path, _ in rows}
    assert {f"{top}/5.c" for top in ("src", "vendor", "untracked", "dist")} < named
    assert [row for row in rows if row[0].startswith("env/")] == [
        ("env/lib/sly.pth", "host_runs"),
        ("env/lib/own.txt", "ordinary"),
    ]
    assert "+++ b/env/lib/5.c" in hood.cli("approvals", "show", question).stdout


def test_a_forged_marker_folds_nothing_that_the_host_runs(hood):
    hood.repository({"a": "a"})
    hood.git("config", "core.hooksPath", "out/hooks")
    script = "mkdir -p out/hooks; touch out/CACHEDIR.TAG out/hooks/{pre-commit,a,b,c,d,e}"
    rows = stat(hood, "approvals", "show", hood.call(script).question)
    assert ("out/hooks/pre-commit", "host_runs") in rows


def test_a_new_folder_that_the_call_commits_is_not_folded(hood):
    hood.repository({"a": "a"})
    script = "mkdir lib out; touch {lib,out}/{CACHEDIR.TAG,a,b,c,d}; git add lib; git commit -qm a"
    rows = stat(hood, "approvals", "show", hood.call(script, skill=hood.skill()).question)
    assert {("lib/a", "ordinary"), ("out", "generated")} < set(rows)


def test_the_users_pager_is_used_on_a_terminal_only(hood, monkeypatch):
    hood.ok("echo new >a; mkdir bin; printf '#!/bin/sh\\necho planted' >bin/sed; chmod +x bin/sed")
    write(hood.base, {"system/less": '#!/bin/sh\necho "less $LESS"; cat >/dev/null'})
    (hood.base / "system/less").chmod(0o755)
    for name in ("PAGER", "LESS"):
        monkeypatch.delenv(name, raising=False)
    diff, paged = shlex.join([*FUMEHOOD, "diff"]), "PAGER='sed s/^/paged/ | cat'"
    lines = (
        f"{paged} {diff}",
        f"{paged} {diff} --no-pager",
        f"{paged} {diff} | cat",
        f"{paged} FUMEHOOD_PAGER= {diff}",
        diff,
        f"PAGER=missing {diff} 2>/dev/null; echo $?",
    )
    path = f"PATH={hood.ws}/bin:{hood.base}/system:$PATH; export TERM=xterm"
    term = Terminal("; ".join((path, *(f"{line}; echo next" for line in lines))))
    term.end()
    ends = [term.rows[n - 1] for n, row in enumerate(term.rows) if row == "next"]
    assert ends == ["paged+new", "+new", "+new", "+new", "less -R -FX", "125"]
