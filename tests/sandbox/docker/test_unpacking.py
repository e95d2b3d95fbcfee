"""The archive that comes back from a daemon is hostile."""

import io
import tarfile
from types import SimpleNamespace

import pytest

from fumehood.sandbox import SandboxError
from fumehood.sandbox.docker.unpacking import Unpacker
from fumehood.sandbox.survey import Survey
from support import snapshot, write

TOP = ("0", tarfile.DIRTYPE)


def packed(*members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, kind, *target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, "".join(target), 0o755
            member.size = 3 * (kind == tarfile.REGTYPE)
            archive.addfile(member, io.BytesIO(b"new"))
    return data.getvalue()


def unpack(hood, data):
    stage = SimpleNamespace(folder=str(hood.ws), survey=Survey(str(hood.ws)))
    return Unpacker(stage, {}, 100, hood.base).unpack(iter([data]))


def test_a_good_one(hood):
    hood.write({"gone": "1"})
    (hood.ws / "d").symlink_to(hood.home)
    assert unpack(hood, packed(TOP, ("0/d", tarfile.DIRTYPE), ("0/d/a", tarfile.REGTYPE))) == 97
    assert hood.snapshot() == {"d": ("folder", 0o755), "d/a": ("file", 0o755, b"new")}


@pytest.mark.parametrize(
    "members",
    [
        [("0/../home/secret", tarfile.REGTYPE)],
        [("0/..", tarfile.DIRTYPE), ("0/../home", tarfile.DIRTYPE)],
        [("0/l", tarfile.SYMTYPE, "../home"), ("0/l/secret", tarfile.REGTYPE)],
        [
            ("0/l", tarfile.DIRTYPE),
            ("0/l", tarfile.SYMTYPE, "../home"),
            ("0/l/secret", tarfile.REGTYPE),
        ],
        [("0/a", tarfile.LNKTYPE, "0/../home/secret")],
        [("0/l", tarfile.SYMTYPE, "../home/secret"), ("0/a", tarfile.LNKTYPE, "0/l")],
        [("0", tarfile.SYMTYPE, "home")],
    ],
)
def test_no_name_leads_out(hood, members):
    write(hood.home, {"secret": "CANARY"})
    before = snapshot(hood.home)
    with pytest.raises((SandboxError, FileNotFoundError)):
        unpack(hood, packed(TOP, *members))
    assert (snapshot(hood.home), "CANARY" in str(hood.snapshot())) == (before, False)


@pytest.mark.parametrize("length", [0, 512, 1024, 1536])
def test_one_that_was_cut_short_deletes_nothing(hood, length):
    hood.write({"a": "old", "b": "old"})
    with pytest.raises(SandboxError):
        unpack(hood, packed(TOP, ("0/a", tarfile.REGTYPE), ("0/b", tarfile.REGTYPE))[:length])
    assert hood.read("b") == "old"
