import os
from itertools import product

from fumehood.real_path import real_path


def test_it_agrees_with_the_standard_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("d/d")
    os.mkfifo("fifo")
    os.mkdir("x (deleted)")
    links = {"deep": "d/d", "loop": "loop", "broken": "missing/x", "absolute": tmp_path / "d"}
    for name, target in links.items():
        os.symlink(target, name)
    names = ["", ".", "..", "d", "fifo", "missing", "x (deleted)", *links]
    paths = [*names, *map("/".join, product(names, repeat=3))]
    assert [real_path(path) for path in paths] == [os.path.realpath(path) for path in paths]
