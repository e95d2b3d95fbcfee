"""A program in the sandbox runs a handler outside, as if that were a command."""

import hashlib
import os

from fumehood.sandbox import CHANNEL

SCRIPT = f"""
printf in | {CHANNEL} echo 'a b' '' c; echo " $?"
{CHANNEL} copy < big | sha256sum
{CHANNEL} echo < big; echo $?
{CHANNEL} other; echo $?
{CHANNEL} echo "$(head -c 90000 /dev/zero | tr '\\0' x)"{{,,}}; echo $?
"""


async def echo(channel):
    await channel.write(repr((channel.arguments, await channel.read(1024))).encode())
    await channel.write(await channel.dialer.asking(lambda run: run(lambda: b"asked\n")), 2)
    return 7


async def copy(channel):
    while data := await channel.stdin.receive():
        await channel.write(data)
    return 0


def test_arguments_streams_status_and_limits(backend, monkeypatch):
    backend.write({"big": (big := os.urandom(3 << 20))})
    conversation = backend.conversation()
    conversation._gate.confinement.tuning["channels"] = {"echo": echo, "copy": copy}
    result = conversation.call(SCRIPT)
    assert result.stdout.decode().splitlines() == [
        "(('a b', '', 'c'), b'in') 7",
        f"{hashlib.sha256(big).hexdigest()}  -",
        *["255"] * 3,
    ]
    assert result.stderr.decode().splitlines() == [
        "asked",
        "fumehood: the input was over 1 KiB",
        "fumehood: this call has no channel of that name",
        "fumehood: the arguments were over 256 KiB",
    ]
