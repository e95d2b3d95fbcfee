"""Renames and hard links give what they give bare, whichever way a program makes its calls."""

import os
import shutil
import subprocess

import pytest

from support import snapshot

pytestmark = pytest.mark.meets_rights
PROGRAM = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
    char *old = words[2], *new = words[3];
    int base = count > 4 ? open(words[4], O_PATH) : AT_FDCWD, failed = 1;
    switch (*words[1]) {
    case 'r': failed = count > 4 ? renameat(base, old, base, new) : rename(old, new); break;
    case 'x': failed = renameat2(base, old, base, new, RENAME_EXCHANGE); break;
    case 'l': failed = count > 4 ? linkat(base, old, base, new, 0) : link(old, new); break;
    }
    printf("%s %s\n", old, failed ? ({ static char text[99]; snprintf(text, 99, "%m"); text; }) : "ok");
}
"""
RENAMES = """
./static r a moved; ./static r "$PWD/b/" "$PWD/moved/b"; ./static r deep ../up c; ./static x d e
./static r f full; ./static r missing other; ./static r f f/inside; ./static r f /tmp/../proc/f
./static r file renamed
mkdir new; before=$(stat -c %i new); ./static r new newer; test $before = $(stat -c %i newer); echo $?
(setsid sh -c 'sleep 0.1; ./static r g orphaned' &) | cat
"""
LINKS = """
./static l one one2; ./static l two ../two2 sub; ln three three2; ./static l one three
test one -ef one2 -a sub/two -ef two2 -a three -ef three2; echo $?
cp one one2 2>/dev/null; cat one; stat -c '%h %F' one sub/two three
"""


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "static"
    subprocess.run(["cc", "-static", "-xc", "-", "-o", path], input=PROGRAM, text=True, check=True)
    return path


def test_a_static_program_renames_folders_and_links_files(anywhere, static):
    folders = ("a/sub", "b", "c/deep", "d", "e", "f", "full", "g")
    names = (*(f"{folder}/file" for folder in folders), "file", "one", "sub/two", "three")
    anywhere.write({name: f"{name}\n" for name in names})
    shutil.copy(static, anywhere.ws)
    bare = shutil.copytree(anywhere.ws, anywhere.base / "bare")
    expected = subprocess.check_output(["sh", "-c", RENAMES + LINKS], cwd=bare, text=True)
    printed = anywhere.ok(RENAMES + LINKS)
    assert printed.replace(str(anywhere.ws), str(bare)) == expected
    assert snapshot(anywhere.ws) == snapshot(bare)
    assert os.path.samefile(anywhere.ws / "sub/two", anywhere.ws / "two2")


def test_a_repository_in_the_workspace_can_be_cloned(anywhere):
    anywhere.repository({"file": "text"}, anywhere.ws / "repo")
    anywhere.git("clone", "-q", "repo", "earlier")  # So its objects have two names already.
    anywhere.repository({"file": "other"}, anywhere.ws / "lone")
    script = "git clone -q ./repo a && git clone -q --local lone b && git clone -q --bare lone c"
    result = anywhere.call(f"{script} && git -C a fsck && cat a/file b/file")
    assert (result.status, result.stdout) == (0, b"textother"), result.stderr


def test_a_program_with_the_loader_and_no_c_library_starts(hood):
    """As Go's position-independent ones are."""
    source = '#include <sys/syscall.h>\nvoid _start(void) { __asm__("syscall" :: "a"(SYS_exit), "D"(7)); }'
    command = ["cc", "-nostdlib", "-pie", "-fPIE", "-xc", "-", "-o", hood.ws / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    assert b"/ld-" in (hood.ws / "program").read_bytes()
    assert hood.call("./program").status == 7
