import base64
import os
import platform
import tempfile
from pathlib import Path

from support import write
from support.responses import PIXEL, call, patch, run_codex, shell
from support.skills import manifest
from support.wrapped import PROGRAMS

CANARY = "canary-4f1c9e"


def test_the_model_is_told_of_a_patch_just_what_has_happened(codex):
    codex.repository({"a": "1\n", "twice": "x\nx\n", "note": "*** Add File: note\nold\n"})
    (codex.ws / "binary").write_bytes(b"\xff\xfe")
    (codex.ws / "link").symlink_to("a")
    policy = codex.policy({"who": "agent", "deny": {"write": ["locked"]}})
    refused = patch("*** Add File: half", "+x", "*** Add File: locked", "+x")[0]["input"]
    second = ("*** Update File: a", "@@", "-2", "+3")
    steps = (
        patch("*** Update File: a", "@@", "-1", "+2", *second),
        patch("*** Update File: link", "@@", "-1", "+2", *second),
        shell(f"applypatch <<'E'\n{refused}E"),
        shell(f"cd . && apply_patch <<'END-1'\n{refused}END-1"),
        patch("*** Add File: half", "+x", "*** Add File: /var/tmp/lost", "+x"),
        patch("*** Delete File: binary"),
        patch("\xa0*** Update File: twice", "@@", "-x", "+y", "*** Add File: b", "+b"),
        patch("*** Update File: note", "@@", " *** Add File: note", "-old", "+new"),
    )
    told = run_codex(codex, *steps, options=("--policy", policy)).told
    assert all("nothing of this patch was applied: it names" in text for text in told[:2]), told
    assert all("may not write locked. Nothing was applied" in text for text in told[2:4]), told
    assert "not applied: /var/tmp/lost" in told[4]
    assert all("Success." in text for text in told[5:]), told
    assert sorted(os.listdir(codex.ws)) == [".git", "a", "b", "link", "note", "twice"]
    assert (codex.read("a"), codex.read("twice")) == ("1\n", "y\nx\n")
    assert codex.read("note").endswith("new\n")


def test_no_folder_of_the_host_is_taken_for_a_skill(codex):
    codex.repository({"own/SKILL.md": manifest("own")})
    with tempfile.TemporaryDirectory(dir="/tmp") as other:  # A call has a /tmp of its own.
        write(Path(other), {"SKILL.md": manifest("other"), "notes": CANARY})
        model = run_codex(
            codex,
            shell(f"mkdir {other} && cat */SKILL.md > {other}/SKILL.md"),
            call("view_image", path=f"{other}/SKILL.md"),
            shell(f"cat {other}/notes"),
            call("view_image", path="own/SKILL.md"),
            shell(f"ls {codex.ws}/own; echo $SKILL_DIR"),
        )
    assert CANARY not in model.sent
    assert model.told[-1].endswith(f"{codex.ws}/own\n")


def test_npms_layout_a_role_and_the_files_that_arguments_name(codex):
    package, target = codex.base / "lib/node_modules/@openai/codex", platform.machine()
    write(package, {"package.json": "{}", "bin/codex.js": "#!/usr/bin/env node\n"})
    (package / "bin/codex.js").chmod(0o755)
    vendor = package / "node_modules/@openai/codex-linux-x64/vendor"
    vendor.mkdir(parents=True)
    (vendor / f"{target}-unknown-linux-musl").symlink_to(PROGRAMS["codex"].parents[1])
    (codex.base / "bin/codex").unlink()
    (codex.base / "bin/codex").symlink_to(package / "bin/codex.js")

    codex.repository({"sub/AGENTS.md": "SUB-RULE"})
    for name in ("a.png", "b.png"):
        (codex.ws / name).write_bytes(base64.b64decode(PIXEL))
    role = 'name = "critic"\ndescription = "d"\ndeveloper_instructions = "ROLE-TEXT"'
    write(codex.home, {".codex/agents/critic.toml": role, "kept": "kept"})
    (alias := codex.base / "alias").symlink_to(codex.ws)
    (codex.ws / "last").symlink_to(codex.home / "kept")
    policy = codex.policy({"who": "agent", "deny": {"spawn": ["worker"]}})
    given = {"task_name": "part", "message": "go", "fork_turns": "none"}
    files = ("-i", "a.png", alias / "b.png", "-o", alias / "last")
    model = run_codex(
        codex,
        patch("*** Add File: new", "+x"),
        call("spawn_agent", "collaboration", agent_type="worker", **given),
        call("spawn_agent", "collaboration", agent_type="critic", **given),
        call("wait_agent", "collaboration", timeout_ms=60_000),
        options=("--policy", policy),
        arguments=("exec", "-C", "sub", *files, "do it"),
    )
    assert model.requests, model.done.stderr
    assert str(model.requests[0]).count("data:image/png") == 2
    assert "SUB-RULE" in str(model.requests[0])
    assert codex.read("sub/new") == "x\n"
    assert "may not spawn worker" in model.told[1]
    assert "ROLE-TEXT" in model.sent
    assert f"fumehood codex resume {model.headers[0]['session-id']}" in model.done.stderr
    assert (codex.home / "kept").read_text() == "kept"
    assert "the last message was not written" in model.done.stderr
