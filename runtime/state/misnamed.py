"""Finding a policy file that has nearly the right name, and so would never be read."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fumehood.lazy_regex import lazy_regex
from fumehood.policy import PolicyError

from .projects import PROJECT_POLICY

_NEAR_NAME = lazy_regex(r"(?i)\s*\.?polic(y|ies)(\.(ya?ml|yam|json|toml|txt))*[\s.]*")
_DOTTED = (".fumehood.yaml", ".fumehood.yml", ".fumehood-policy.yaml", ".fumehood.policy.yaml")
_PLAIN = ("fumehood.yaml", "fumehood.yml", "fumehood-policy.yaml", "fumehood.policy.yaml")
_OTHER_FOLDERS = ("fumehood", ".Fumehood", ".FumeHood", ".FUMEHOOD", ".fumehoods", ".fume-hood")
_HAS_RULES = lazy_regex(rb"\b(?:rules|lock)[\"']?\s*[:=]|\[\[rules", re.IGNORECASE)
_SNIFFED_BYTES = 1 << 16


def beside(path: str) -> Iterator[str]:
    """The files in a policy's folder that are called nearly as it is."""
    folder, right = os.path.split(path)
    try:
        names = os.listdir(folder) if os.access(folder, os.F_OK) else ()
    except NotADirectoryError:
        if folder.endswith("/.fumehood"):  # The folder itself was saved as the file.
            yield folder
    except OSError:
        return  # Reading the policy itself tells why.
    else:
        yield from (f"{folder}/{n}" for n in names if n != right and _NEAR_NAME.fullmatch(n))


def of_settings(path: str, state: Path | None) -> Iterator[str]:
    """What may be meant as the team's file, or as the user's, who also has a `state` folder."""
    folder, home = os.path.dirname(path), os.path.expanduser("~")
    yield from beside(path)
    others = [f"{folder}.yaml", f"{folder}.yml"] if folder.endswith("/fumehood") else []
    if state and folder != str(state):
        others += [f"{state}/policy.yaml", f"{home}/.fumehood.yaml", f"{home}/.fumehood.yml"]
    yield from (other for other in others if os.access(other, os.F_OK))


def of_project(folder: str, *, is_top: bool) -> Iterator[str]:
    """What may be meant as a folder's `.fumehood/policy.yaml`.

    Names without a dot count only at a project's top: elsewhere `fumehood` is just a name.
    """
    yield from beside(f"{folder}/{PROJECT_POLICY}")
    for name in (*_DOTTED, *_PLAIN) if is_top else _DOTTED:
        if os.access(path := f"{folder}/{name}", os.F_OK):
            yield path
    for name in _OTHER_FOLDERS if is_top else ():
        yield from beside(f"{folder}/{name}/")


def refuse(found: Iterable[str], right: str, in_force: Collection[str]) -> None:
    """Raises if one of these has rules, unless it is in force under some name."""
    for path in sorted(found):
        if _has_rules(path) and not any(_is_same(path, other) for other in in_force):
            verb = "merge it into" if os.path.isfile(right) else "rename it to"
            raise PolicyError(
                f"this looks like a policy, but none is read under this name, so it would protect "
                f"nothing; {verb} {right}, or end its name with .off",
                path,
            )


def _has_rules(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return bool(_HAS_RULES.search(file.read(_SNIFFED_BYTES).replace(b"\0", b"")))
    except OSError:
        return True


def _is_same(path: str, other: str) -> bool:
    return os.path.exists(other) and os.path.samefile(path, other)
