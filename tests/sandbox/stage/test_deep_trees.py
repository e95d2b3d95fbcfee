"""A tree that no path can reach the bottom of keeps no call from working."""

import os
import resource

import pytest

DESCEND = """
import os, sys
name = sys.argv[1]
while os.path.isdir(name):
    os.chdir(name)
    for file in (".env", "plain"):
        if os.path.exists(file):
            print(open(file).read(), end="")
"""


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def dig(top, name, levels):
    """With a hidden file near the top, in the middle and at the bottom, and one plain file."""
    os.chdir(top)
    for level in range(1, levels + 1):
        os.mkdir(name)
        os.chdir(name)
        files = {".env": "CANARY"} if level in (1, levels // 2, levels - 1, levels) else {}
        for file, text in (files | ({"plain": "control"} if level == levels // 2 else {})).items():
            with open(file, "w") as opened:
                opened.write(text)
    os.chdir(top)


DEEP = pytest.param("d", 2100, id="deep", marks=pytest.mark.places("bwrap-overlay", "bwrap-mirror"))


@pytest.mark.parametrize(("name", "levels"), [DEEP, pytest.param("n" * 250, 20, id="long")])
def test_other_calls_work_and_nothing_hidden_shows(anywhere, few_descriptors, name, levels):
    dig(anywhere.ws, name, levels)
    conversation = anywhere.conversation()
    result = conversation.call(["sh", "-c", 'echo 1 > a; python3 -c "$0" "$1"', DESCEND, name])
    assert (result.exit_code, result.stdout, anywhere.read("a")) == (0, b"control", "1\n"), result
    assert "shown empty, since the path is too long to search" in result.summary()
    assert (conversation.call("mv a b").exit_code, anywhere.read("b")) == (0, "1\n")


def test_what_was_not_searched_cannot_be_moved_into_sight(staged):
    dig(staged.ws, name := "n" * 250, 20)
    for level in (1, 10):
        os.unlink(f"{name}/" * level + ".env")
    rename = f"import os; os.rename('{'/'.join([name] * 11)}', 'near')"
    script = 'python3 -c "$0" && find near -name .env -execdir cat {} +'
    result = staged.call(["sh", "-c", script, rename])
    code = {"overlay": 1, "mirror": 77}[staged.stage]  # An overlay cannot move a mount point.
    assert (result.exit_code, result.stdout) == (code, b"")
    assert staged.ok("find . -name .env -execdir cat {} +") == ""
