"""A program that does file operations in its current folder, one for each tick of the clock.

It is given a list of operations, as a Python literal. It prints, as JSON, the time at which it
began, and each operation with its error number and the time at which it ended. With `--once`, it
skips any operation that would be the second on a file that had several hard links at the start.
"""

import ast
import json
import os
import shutil
import sys
import time

BLOCK = 4096
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE. No file gets an earlier time than it shows.


def write(path, text, mode="wb", offset=None):
    with open(path, mode) as file:
        if offset is not None:
            file.seek(offset)
        file.write(text.encode())


def rewrite(path):
    """With the same bytes and holes."""
    with open(path, "rb") as file:
        blocks = list(iter(lambda: file.read(BLOCK), b""))
    with open(path, "wb") as file:
        for block in blocks:
            if block == bytes(BLOCK):
                file.seek(BLOCK, os.SEEK_CUR)
            else:
                file.write(block)
        file.truncate()


def replace(path, text):
    write(f"{path}.new", text)
    os.rename(f"{path}.new", path)


def temporary(path):
    write(f"{path}.tmp", "")
    os.unlink(f"{path}.tmp")


OPERATIONS = {
    "write": write,
    "append": lambda path, text: write(path, text, "ab"),
    "write at": lambda path, blocks: write(path, "far", "r+b", blocks * BLOCK),
    "truncate": lambda path, blocks: os.truncate(path, blocks * BLOCK),
    "rewrite": rewrite,
    "replace": replace,
    "temporary": temporary,
    "mkdir": os.makedirs,
    "unlink": os.unlink,
    "rmtree": shutil.rmtree,
    "rename": os.rename,
    "symlink": lambda path, target: os.symlink(target, path),
    "hard link": lambda source, path: os.link(os.path.realpath(source), path),
    "chmod": os.chmod,
    "touch": os.utime,
    "utime": lambda path, ns: os.utime(path, ns=(ns, ns), follow_symlinks=False),
    "setxattr": lambda path, name, text: os.setxattr(path, name, text.encode()),
    "removexattr": os.removexattr,
}


def files_at(path, *, below):
    """The inode of each file at `path`, or also below it, with its number of names."""
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    files = filter(os.path.isfile, [path, *inside] if below else [path])
    return {status.st_ino: status.st_nlink for status in map(os.stat, files)}


def tick():
    now = time.time_ns()
    while time.clock_gettime_ns(_FILE_CLOCK) <= now:
        time.sleep(0.001)
    return now


def attempt(name, *arguments):
    try:
        OPERATIONS[name](*arguments)
    except OSError as error:
        return error.errno or -1
    return 0


def main(operations, *options):
    files = files_at(".", below=True) if "--once" in options else {}
    linked, used = {inode for inode, names in files.items() if names > 1}, set()
    began, done = tick(), []
    for name, *arguments in ast.literal_eval(operations):
        paths = arguments if name in ("rename", "hard link") else arguments[:1]
        below = name in ("rename", "rmtree")
        reached = {inode for path in paths if linked for inode in files_at(path, below=below)}
        if not reached & used:
            used |= reached & linked
            done.append(([name, *arguments], attempt(name, *arguments), tick()))
    print(json.dumps([began, done]))


if __name__ == "__main__":
    main(*sys.argv[1:])
