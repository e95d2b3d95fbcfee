import base64
import json
import re

from support import write
from support.responses import PIXEL, ResponsesModel, call, code, patch, run_codex, shell
from support.skills import manifest
from support.wrapped import KEY

CANARY = "canary-4f1c9e"
BODY = (
    "Look over each changed line with care, and tell the author all that could go wrong there. " * 2
)


def conversation_of(model):
    return re.search(r"conversation (\w+):", model.done.stderr)[1]


def test_a_day_of_work_passes_the_gate_and_is_undone_exactly(codex):
    codex.repository(
        {
            "src/app.py": "def add(a, b):\n    return a - b\n" + f"# {KEY}\n",
            "test.py": "from src.app import add\nassert add(1, 2) == 3\nprint('passed')\n",
            "old.txt": "old\n",
            "AGENTS.md": "TOP-RULE",
            ".gitignore": ".env\n",
        }
    )
    codex.write({".env": CANARY})
    before = codex.snapshot()

    def save_another():
        codex.write({"src/.env": CANARY})
        return call("view_image", path="src/.env")

    fix = ("*** Update File: src/app.py", "@@", "-    return a - b", "+    return a + b")
    half = ("*** Add File: half.txt", "+half", *fix)
    model = run_codex(
        codex,
        patch(*fix, "*** Add File: new/file.txt", "+new", "*** Delete File: old.txt"),
        patch(*half),
        shell(f"apply_patch <<'E'\n{patch(*half)[0]['input']}E"),
        patch("*** Add File: half.txt", "+half", "*** Delete File: .env"),
        shell("python3 test.py && rm -rf nothing"),
        shell("pwd; git commit -qam fix; env", workdir="src"),
        shell("cat .env"),
        save_another,
        shell(f"echo {PIXEL} | base64 -d > /tmp/a.png"),
        call("view_image", path="/tmp/a.png"),
        shell(
            "apply_patch <<'E'\n*** Begin Patch\n*** Add File: b\n+b\n*** End Patch\nE",
            workdir="src",
        ),
        code("text(await tools.exec_command({cmd: 'cat src/b new/file.txt'}))"),
        arguments=("exec", "-o", codex.base / "last", "do it"),
    )
    assert (model.done.returncode, model.done.stdout) == (0, "Done.\n"), model.done.stderr
    patched, stale, in_shell, refused, tested, committed, *denied, _, image, _, coded = model.told
    assert "A new/file.txt\nM src/app.py\nD old.txt" in patched
    assert "-    return a - b\n+    return a + b" in model.done.stderr  # Its own diff.
    assert "nothing of this patch was applied: Failed to find expected lines" in stale
    assert "nothing of this patch was applied" in in_shell
    assert codex.read("src/app.py").endswith(f"a + b\n# {KEY}\n")
    assert KEY not in model.done.stderr
    assert "passed" in tested
    assert f"Output:\n{codex.ws}/src\n" in committed
    hidden = [re.search(r"agent may not read (\S+)\.", told)[1] for told in (refused, *denied)]
    assert hidden == [".env", ".env", "src/.env"]
    assert base64.b64decode(json.loads(image)[0]["image_url"].partition(",")[2])[1:4] == b"PNG"
    assert r"b\\nnew\\n" in coded
    assert "TOP-RULE" in json.dumps(model.requests[0])
    assert CANARY not in model.sent
    assert KEY not in model.sent
    assert {headers["Authorization"] for headers in model.headers} == {f"Bearer {KEY}"}
    assert codex.git("log", "--format=%s") == "fix\nfirst\n"
    assert not (codex.ws / "half.txt").exists()
    assert (codex.base / "last").read_text() == "Done."
    assert ": 3 checkpoints, 3 denials, 0 hosts." in model.done.stderr
    assert f"fumehood codex resume {model.headers[0]['session-id']}" in model.done.stderr

    (codex.ws / "src/.env").unlink()
    assert codex.cli("undo", "--conversation", conversation_of(model)).returncode == 0
    assert codex.snapshot() == before


def test_skills_and_subagents_are_bound_and_a_held_patch_lands_whole(codex):
    codex.repository({".agents/skills/review/SKILL.md": manifest("review", BODY)})
    write(
        codex.home,
        {".codex/skills/mine/SKILL.md": manifest("mine"), ".codex/skills/mine/a": "A-TEXT"},
    )
    policy = codex.policy(
        {"who": "agent", "ask": {"write": ["held/**"]}},
        {"who": "skill:*", "allow": {"write": ["**"]}},
        {"who": "skill:review", "deny": {"write": ["src/**"]}},
        {"who": "*", "depth": 1, "deny": {"write": ["top/**"], "spawn": ["*"]}},
    )
    spawn = call("spawn_agent", "collaboration", task_name="part", message="go")
    model = run_codex(
        codex,
        patch("*** Add File: held/a", "+a", "*** Add File: free", "+b"),
        patch("*** Add File: src/a", "+a"),
        spawn,
        call("wait_agent", "collaboration", timeout_ms=60_000),
        shell("mkdir top && touch top/main"),
        shell("cat .agents/skills/review/SKILL.md"),
        patch("*** Add File: src/b", "+b"),
        shell(f"cat {codex.home}/.codex/skills/mine/a"),
        subagent=[shell("mkdir top && touch top/sub"), patch("*** Add File: top/p", "+p"), spawn],
        options=("--policy", policy),
    )
    assert model.done.returncode == 0, model.done.stderr
    told = "\n".join(model.told)
    assert all(f"may not write top/{name}" in told for name in ("sub", "p")), told
    assert "may not spawn" in told
    assert "skill:review may not write src/b" in model.told[-2]
    assert "A-TEXT" in model.told[-1]
    made = {path for path in codex.snapshot() if re.match(r"(src|top|held)/|free", path)}
    assert made == {"src/a", "top/main"}
    question = re.search(r"approvals show (\w+)", model.done.stderr)[1]
    assert question in model.told[0]
    assert codex.cli("approvals", "allow", question).returncode == 0
    assert (codex.read("held/a"), codex.read("free")) == ("a\n", "b\n")


def test_a_terminal_takes_input_a_server_is_reached_and_a_session_is_resumed(codex):
    codex.repository({"page.txt": "PAGE-TEXT"})
    codex.git("commit", "--allow-empty", "-qm", "second")

    def answer():
        session = int(re.search(r"session ID (\d+)", model.told[0])[1])
        return call("write_stdin", session_id=session, chars="Ada\n", yield_time_ms=30_000)

    def fetch():
        """Until the server has begun to listen."""
        if "PAGE-TEXT" in model.told[-1] or len(model.told) > 50:
            return "Done."
        model.steps.append(fetch)
        return shell("curl -sS localhost:8123/page.txt")

    steps = (
        shell("test -t 0 && read name && echo Hello $name | tee said", tty=True, yield_time_ms=250),
        answer,
        shell("python3 -m http.server 8123", yield_time_ms=250),
        fetch,
    )
    with ResponsesModel(steps) as model:
        done = codex.cli("codex", "--base-url", model.url, "--", "exec", "FIRST-TASK")
    assert done.returncode == 0, done.stderr
    assert "Hello Ada" in model.told[1]
    assert codex.read("said") == "Hello Ada\n"
    assert "PAGE-TEXT" in model.told[-1]

    arguments = ("exec", "-s", "read-only", "resume", "--last", "more")
    steps = (shell("cat page.txt"), shell("touch new"), patch("*** Add File: new", "+x"))
    model = run_codex(codex, *steps, arguments=arguments)
    assert "FIRST-TASK" in model.sent
    assert "PAGE-TEXT" in model.told[-3]
    assert "read-only mode" in model.told[-2]
    assert not (codex.ws / "new").exists()

    codex.git("branch", "base", "HEAD~")
    model = run_codex(codex, subagent=[shell("git log")], arguments=("review", "--base", "base"))
    assert codex.git("rev-parse", "base").strip() in json.dumps(model.requests[0])
    assert "second" in model.told[0]


def test_doctor_tries_the_installed_program(codex):
    (check,) = (check for check in codex.json("doctor") if check["name"] == "codex")
    assert check["status"] == "ok", check
