"""What the gate adds, as deepagents sees it."""

from fumehood import Conversation
from fumehood.deepagents import FumehoodBackend


def test_what_was_not_applied_is_no_success(guarded):
    workspace, policy = guarded
    (workspace / "json.py").write_text("open('ran', 'w')")
    with Conversation(workspace, policy=policy) as conversation:
        backend = FumehoodBackend(conversation)
        assert backend.edit(f"{workspace}/free", "old", "new").occurrences == 1
        assert "held for question" in backend.edit(f"{workspace}/reviewed", "old", "new").error
        assert "may not write" in backend.write(f"{workspace}/locked", "new").error
        assert "may not delete" in backend.delete(f"{workspace}/locked").error
        assert "may not read" in backend.read(f"{workspace}/.env").error
        assert backend.download_files([f"{workspace}/.env"])[0].error == "permission_denied"
        found = backend.grep("old", str(workspace)).matches
        assert sorted(match["path"].rpartition("/")[2] for match in found) == ["locked", "reviewed"]
        assert {"path": f"{workspace}/free", "is_dir": False} in backend.glob("f*").matches
        refused = backend.execute("cat free")
        assert (refused.exit_code, "may not run cat" in refused.output) == (77, True)
        assert backend.execute("sleep 600", timeout=1).exit_code == 124
    texts = [(workspace / name).read_text() for name in ("free", "reviewed", "locked")]
    assert (texts, (workspace / "ran").exists()) == (["new\n", "old\n", "old\n"], False)
