import os

from fumehood.sandbox import remove
from support import write


def test_a_folder_is_removed_although_a_file_goes_after_it_was_listed(tmp_path, monkeypatch):
    write(folder := tmp_path / "state", {"a.db": "", "a.db-wal": ""})
    scandir = os.scandir

    def list_then_delete(fd):
        entries = list(scandir(fd))
        (folder / "a.db-wal").unlink()
        return entries

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_then_delete)
        remove(folder)
    assert not folder.exists()
