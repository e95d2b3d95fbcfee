"""File operations for the adapters. Each is one call, and fails with the usual `OSError`.

Guarantees: no path is opened or resolved in this process; an operation that returns has been
applied; and text that was redacted on its way out is never written back over the real value.
"""

import errno
import os
import re
import stat

from fumehood.credentials.binding import MARKER
from fumehood.runtime.gate.reporting.outside_writes import has_lost_writes
from fumehood.runtime.result import Outcome

from .calls import MAX_OUTPUT, Calls, Done

MAX_READ = 100 << 20
_CODES = {os.strerror(code): code for code in errno.errorcode}
_MAKE_PARENT = '{ [ -e "${1%/*}/" ] || [ -f "${1%/*}" ] || mkdir -p -- "${1%/*}"; }'
_REDACTED = (
    "the content has a [fumehood:redacted:...] marker, which would take the place of a secret's "
    "real value. Edit around that part with a command, such as sed"
)


def read(calls: Calls, path: str, most: int = MAX_READ) -> bytes:
    """A larger file than `most` is EFBIG."""
    script = """
        [ -f "$1" ] || [ -d "$1" ] || [ ! -e "$1" ] || { echo ": Invalid argument" >&2; exit 1; }
        exec head -c "$2" -- "$1"
    """
    # Room for markers, which may be longer than what they stand for.
    done = _run(calls, "read", "read", script, path, str(most + 1), most=2 * most + 2)
    if done.is_truncated or len(done.result.stdout) > most:
        raise OSError(errno.EFBIG, f"the file has over {most:,} bytes", path)
    return done.result.stdout


def write(calls: Calls, path: str, data: bytes) -> None:
    """Makes the folders above it, and follows a symlink."""
    names = {name.decode() for name in MARKER.findall(data)}
    if names.intersection(calls.conversation.gate.state.redactor.values):
        raise PermissionError(errno.EPERM, _REDACTED, path)
    _run(
        calls, "write", "write", f'{_MAKE_PARENT} && exec tee -- "$1" >/dev/null', path, stdin=data
    )


def exists(calls: Calls, path: str) -> bool:
    return bool(_run(calls, "read", "stat", '[ ! -e "$1" ] || echo yes', path).stdout)


def size_of(calls: Calls, path: str) -> int | None:
    """None for a folder. It follows a symlink."""
    mode, size = _run(calls, "read", "stat", 'exec stat -Lc "%f %s" -- "$1"', path).stdout.split()
    return None if stat.S_ISDIR(int(mode, 16)) else int(size)


def entries(calls: Calls, path: str) -> dict[str, bool]:
    """Each name, with whether it leads to a folder."""
    script = r"""
        ls -- "$1/." >/dev/null && cd -P "$1" || exit
        for name in * .[!.]* ..?*; do
            if [ -d "$name" ]; then printf 'd%s\0' "$name"
            elif [ -e "$name" ] || [ -L "$name" ]; then printf 'f%s\0' "$name"; fi
        done
    """
    done = _run(calls, "read", "list", script, path)
    if done.is_truncated:
        raise OSError(errno.EFBIG, "the folder has too many entries to list", path)
    found = os.fsdecode(done.result.stdout).split("\0")[:-1]
    return dict(sorted((entry[1:], entry[0] == "d") for entry in found))


def real_path(calls: Calls, path: str) -> str:
    done = _run(calls, "read", "resolve", 'exec realpath -m -- "$1"', path)
    return os.fsdecode(done.result.stdout).removesuffix("\n")


def make_folder(calls: Calls, path: str) -> None:
    _run(calls, "write", "mkdir", 'exec mkdir -p -- "$1"', path)


def remove(calls: Calls, path: str) -> None:
    """With all that is in it. The workspace itself, and a folder above it, is a ValueError."""
    script = """
        stat -- "$1" >/dev/null || exit
        real=$(realpath -q -- "$1")
        [ -L "$1" ] || case "$2/" in "${real%/}"/*) echo root; exit; esac
        exec rm -rf -- "$1"
    """
    if _run(calls, "write", "remove", script, os.path.normpath(path), calls.root).stdout:
        raise ValueError(f"{path} holds the workspace, and cannot be removed")


def move(calls: Calls, source: str, target: str) -> None:
    script = f'{_MAKE_PARENT} && exec mv -fT -- "$2" "$1"'
    _run(calls, "write", f"move {source} to", script, target, os.path.join(calls.root, source))


def copy(calls: Calls, source: str, target: str) -> None:
    """A symlink to a file gives that file's content. Any other is copied as a symlink."""
    script = f"""
        [ -f "$2" ] && links=-L || links=-P
        {_MAKE_PARENT} && exec cp -RT $links --remove-destination -- "$2" "$1"
    """
    _run(calls, "write", f"copy {source} to", script, target, os.path.join(calls.root, source))


def check_applied(done: Done, path: str) -> None:
    """Raises unless the gate has let the call through, with all that it read and wrote."""
    result = done.result
    if result.outcome is Outcome.TIMEOUT:
        raise TimeoutError(errno.ETIMEDOUT, result.summary(), path)
    if (
        result.outcome in (Outcome.HELD, Outcome.REFUSED)
        or result.left_out
        or has_lost_writes(result)
    ):
        raise PermissionError(errno.EACCES, result.summary(), path)
    if result.outcome is not Outcome.APPLIED:
        code = errno.EINVAL if result.outcome is Outcome.INVALID else errno.EIO
        raise OSError(code, result.summary(), path)


def _run(
    calls: Calls,
    tool: str,
    verb: str,
    script: str,
    path: str,
    *more: str,
    stdin: bytes = b"",
    most: int = MAX_OUTPUT,
) -> Done:
    argv = ("sh", "-c", script, "fumehood", os.path.join(calls.root, path), *more)
    done = calls.tool(tool, f"{verb} {path}", argv, stdin=stdin, most=most)
    check_applied(done, path)
    result = done.result
    if result.status:
        said = re.findall(r": ([^:\n]+)$", result.stderr.decode(errors="replace"), re.MULTILINE)
        code = next((_CODES[text] for text in said if text in _CODES), errno.EIO)
        why = done.stderr if code == errno.EIO else f"{os.strerror(code)}\n{result.summary()}"
        raise OSError(errno.EACCES if code == errno.EROFS else code, why.strip(), path)
    if result.denials:  # A hidden file reads as an empty one.
        raise PermissionError(errno.EACCES, result.summary(), path)
    return done
