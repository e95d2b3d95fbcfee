"""What a stage must not get wrong, although it has only times to go by."""

import os
import subprocess
import sys

import pytest


def test_a_copy_of_a_removed_hard_link_is_not_taken_for_it(anywhere):
    hood = anywhere
    for folder in ("copied", "edited", "moved", "unclear"):
        hood.write({f"{folder}/a": folder, f"{folder}/other": ""})
        os.link(hood.ws / folder / "a", hood.ws / folder / "b")

    def is_linked(folder):
        return (hood.ws / folder / "b").samefile(hood.ws / folder / "c")

    hood.ok(
        "cd copied; cp -p a c; rm a; cd ../edited; cp -p a c; rm a; echo >> c; cd ../moved; mv a c"
    )
    assert [is_linked(folder) for folder in ("copied", "edited", "moved")] == [False, False, True]
    assert hood.read("edited/b") == "edited"
    result = hood.call("cd unclear; echo > other; cp -p a c; rm a")
    if hood.stage == "overlay":  # It leaves just what `ln a c; rm a` would.
        assert (result.outcome, "is a hard link" in result.message) == ("held", True)
    else:
        assert (result.outcome, is_linked("unclear")) == ("applied", False)


ON_WHOLE_SECONDS = """
import os, pathlib, sys, time
from fumehood import Conversation
from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams

file = pathlib.Path("f")
with Conversation(".") as conversation:
    conversation.call("true")
    time.sleep(1 - time.time() % 1)
    file.write_text("1")
    reader, writer = os.pipe()

    def edit(_):
        file.write_text("2")
        os.write(writer, b"\\n")

    request = Request("printf 3 > f; echo; read -r _", Streams(edit, bool, reader), 60)
    print(file.stat().st_ctime_ns % 10**9, conversation.submit(request).outcome, file.read_text())
    print(conversation.call("printf 4 > f").outcome, file.read_text())
"""


@pytest.mark.as_root
def test_an_edit_is_noticed_where_times_are_whole_seconds(staged):
    hood, image = staged, staged.base / "image"
    subprocess.run(
        ["/sbin/mkfs.ext4", "-q", "-I", "128", image, "16M"], check=True, capture_output=True
    )
    line = f'mount -o loop {image} {hood.ws} || exit 99; cd {hood.ws}; exec "$@"'
    command = ["unshare", "-m", "sh", "-c", line, "-", sys.executable, "-c", ON_WHOLE_SECONDS]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 99:
        pytest.skip("needs a loop device")
    assert done.stdout.split() == ["0", "held", "2", "applied", "4"], done.stderr
