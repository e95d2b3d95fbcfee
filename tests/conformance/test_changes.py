"""The same command leaves the same files as it would with no sandbox, and they can be undone."""

import os
import subprocess

import pytest

from support import snapshot, write

FILES = {
    **{f"{folder}/sub/a": "1" for folder in ("moved", "gone", "redone", "flattened")},
    **dict.fromkeys(["same", "edited", "chmodded", "grown", "linked", "relinked"], "text"),
    "large": b"x" * 3_000_000,
    os.fsdecode(b"odd \xff\n,:\\"): "odd",
}
WORK = r"""set -e
python3 -c 'import os; os.rename("moved", "there")'
rm -r gone redone flattened grown; mkdir -p redone/new grown shut/in; echo > flattened
t=$(stat -c %y edited); printf TEXT > edited; touch -d "$t" edited; : >> same
printf y | dd of=large bs=1 seek=2500000 conv=notrunc 2>/dev/null
chmod 751 chmodded there/sub; ln linked hard; ln -sf same relinked; cp odd* "$(printf 'new\376')"
echo 1 > shut/in/f; chmod 0 shut/in/f shut/in
"""


@pytest.mark.meets_rights
@pytest.mark.places(
    "bwrap-overlay", "bwrap-mirror", "docker-overlay", "docker-mirror", "docker-copy"
)
def test_every_kind_of_change(anywhere):
    for folder in (anywhere.ws, anywhere.base / "bare"):
        write(folder, FILES)
    subprocess.run(["sh", "-c", WORK], cwd=anywhere.base / "bare", check=True)
    before = anywhere.snapshot()
    result = anywhere.call(f"{WORK} mkfifo fifo")
    assert (result.status, anywhere.snapshot()) == (0, snapshot(anywhere.base / "bare")), result
    assert "same" not in [change.path for change in result.changes]
    assert "left out" in result.summary()
    anywhere.records().undo()
    assert anywhere.snapshot() == before
    anywhere.close()
    assert list(anywhere.state.glob("scratch/*")) == []


def test_an_edit_on_the_host_meanwhile_is_a_conflict(anywhere):
    anywhere.write({"a": "1", "d/b": "1", "untouched": "1"})
    mine = {"a": "mine", "d/new": "mine", "untouched": "mine"}
    result = anywhere.call_during("echo 2 > a; rm -r d", lambda: anywhere.write(mine))
    assert (result.outcome, {name: anywhere.read(name) for name in mine}) == ("held", mine)
    assert "a, d/new changed outside the call" in result.message


def test_no_change_touches_a_hidden_file_and_a_refused_call_leaves_nothing(anywhere):
    anywhere.write({"d/.env": "CANARY", "a": "1"})
    before, conversation = anywhere.snapshot(), anywhere.conversation()
    script = "chmod 600 d/.env; echo x > d/.env; rm -f d/.env; mv d e; echo 2 > a; touch .env"
    assert (conversation.call(script).outcome, anywhere.snapshot()) == ("refused", before)
    assert conversation.call("cat a d/.env; ls -A").stdout == b"1a\nd\n"
