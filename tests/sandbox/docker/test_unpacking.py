"""What comes back from a container is hostile."""

import os
import socket
import stat
import struct
import threading
from types import SimpleNamespace

import pytest

from fumehood.sandbox import SandboxError
from fumehood.sandbox.docker.frames import OFFSET, STATUS, Frame, FrameReader, frame
from fumehood.sandbox.docker.remote_files import RemoteFiles
from fumehood.sandbox.docker.unpacking import Unpacker
from fumehood.sandbox.view.snapshot import TreeSnapshot
from support import snapshot, write

FILE, FOLDER, LINK = (kind | 0o755 for kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK))
CUT = None


def entry(name, mode=FILE, target="", size=3, inode=1):
    status = STATUS.pack(1, inode, mode, size, 1, *[5, 1] * 3)
    return frame(Frame.ENTRY, 0, status + f"{name}\0{target}".encode())


def extent(offset, data):
    return frame(Frame.EXTENT, 0, OFFSET.pack(offset) + data)


def serve(line, listings, content):
    """An init process whose copy is empty at first, and then has these listings."""
    rounds = 0
    with line, line.makefile("rb") as requests:
        while head := requests.read(12):
            kind, _, length = struct.unpack("=III", head)
            path = requests.read(length).decode().rstrip("\0").removeprefix("/ws").strip("/")
            if kind == Frame.STAT:
                rounds, reply = rounds + 1, [entry("/ws", FOLDER)]
            elif kind == Frame.LIST:
                reply = listings[path] if rounds > 1 else []
            else:
                reply = [] if path in listings else content
            if reply is CUT:
                return
            data = b"".join([*reply, frame(Frame.DONE)])
            try:
                line.sendall(struct.pack(">BxxxI", 1, len(data)) + data)
            except BrokenPipeError:
                return


def unpack(hood, listings, content=None, room=100):
    ours, theirs = socket.socketpair()
    content = content or [extent(0, b"new")]
    init = threading.Thread(target=serve, args=(theirs, listings, content))
    init.start()
    try:
        stage = SimpleNamespace(folder=str(hood.ws), snapshot=TreeSnapshot("/ws"))
        files = RemoteFiles(ours, FrameReader())
        return Unpacker(files, stage, {}, (), hood.base, trusts_times=True).unpack(room)
    finally:
        ours.shutdown(socket.SHUT_RDWR)
        init.join()
        ours.close()


def test_a_good_one(hood):
    hood.write({"gone": "1"})
    (hood.ws / "d").symlink_to(hood.home)
    assert unpack(hood, {"": [entry("d", FOLDER)], "d": [entry("a")]}) == 97
    assert hood.snapshot() == {"d": ("folder", 0o755), "d/a": ("file", 0o755, b"new")}


@pytest.mark.parametrize(
    "entries",
    [
        [entry("../home/secret")],
        [entry("..", FOLDER)],
        [entry("", FOLDER)],
        [entry("l", LINK, "../home"), entry("l/secret")],
        [entry("l", FOLDER), entry("l", LINK, "../home")],
        [entry("a", size=-1)],
        [frame(Frame.ENTRY, 0, b"short\0")],
    ],
)
def test_no_name_leads_out(hood, entries):
    write(hood.home, {"secret": "CANARY"})
    before = snapshot(hood.home)
    with pytest.raises(SandboxError, match="damaged"):
        unpack(hood, {"": entries})
    assert (snapshot(hood.home), hood.snapshot()) == (before, {})


def test_a_hard_link_to_a_symlink_is_not_followed(hood):
    write(hood.home, {"secret": "CANARY"})
    unpack(hood, {"": [entry("l", LINK, "../home/secret"), entry("a")]})
    assert hood.snapshot() == dict.fromkeys("la", ("link", "../home/secret"))


@pytest.mark.parametrize(
    ("size", "content"),
    [
        (3, [extent(-1, b"x")]),
        (3, [extent(2, b"xx")]),
        (3, [extent(0, b"x"), extent(0, b"x")]),
        (1 << 20, [extent(0, bytes(700_000))]),
    ],
)
def test_data_stays_within_its_file_and_the_limit(hood, size, content):
    with pytest.raises(SandboxError, match="damaged"):
        unpack(hood, {"": [entry("a", size=size)]}, content, room=1000)
    assert hood.snapshot() == {}


def test_only_user_attributes_are_set(hood):
    names = (b"user.ok", b"trusted.x", b"user.overlay.opaque")
    unpack(hood, {"": [entry("a")]}, [frame(Frame.XATTR, 0, name + b"\0y") for name in names])
    assert [name for name in os.listxattr(hood.ws / "a") if "selinux" not in name] == ["user.ok"]


def test_a_list_that_was_cut_short_deletes_nothing(hood):
    hood.write({"a": "old", "d/b": "old"})
    before = hood.snapshot()
    with pytest.raises(SandboxError, match="lost"):
        unpack(hood, {"": [entry("d", FOLDER)], "d": CUT})
    assert hood.snapshot() == before
