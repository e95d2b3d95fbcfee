"""What installers put where Python runs it at each start.

Guarantees: each line of a harmless `.pth` file is a folder of the workspace, or byte for byte a
line of a known package. The module that such a line imports at once is on the always-asked list
itself. It is harmless only as it was published, or in a virtual environment that the call made.

The digests are the first half of a SHA-256.
"""

import ast
import fnmatch
import glob
import hashlib
import os
import re

from fumehood.policy.builtin import always_asked
from fumehood.rollback import Change
from fumehood.sandbox import read_file

from .files import MAX_BYTES, ChangedFiles

_LINES = {
    "2f70c2fa9227e9db9348215d9c7b246d": "setuptools' distutils-precedence.pth",
    "69ac3d8f27e679c81b94ab30b3b56e9c": "the _virtualenv.pth of virtualenv and uv",
    # These two import nothing unless a variable says that coverage is being measured.
    "2cbb286eeaf39b2cd7d68cb09c1bc3cf": "coverage's a1_coverage.pth",
    "c3b8d29a0e339d512307ed96990c65f1": "that of coverage 7.13.0",
    "b8e1b828090bfec4b25656d04cd0948d": "pytest-cov.pth",
}
# The two forms of a line of setuptools' `-nspkg.pth`, without the package's name.
_NAMESPACES = ("393a6b2afa5121cdd33c0db96a9b2770", "6a4bb8de276951eab0ea9f12acede319")
_MODULES = {
    # `_distutils_hack/__init__.py` of setuptools 62.5 to 84.0.
    "_distutils_hack/__init__.py": """
        4d27a48545b57dd137ae35376fcf326d 46849a60a7cc85189cf6b5ac62b3f135
        4bf5b0bc8f8af7ce7096e96f7167cf4f 1542e30b6d07156f447ab4bcaec4a3a3
        9b737c2ccce2dad2e896acfb6285c708 a325c4f62f92a19daaa558088e4339af
        df81e6bcba34ee3e3952f776551fb669 ced72e54431ecf2d8d7dbd8a1e27724f""",
    # Of virtualenv 20.25 to 21.7, and of uv 0.4 to 0.12.
    "_virtualenv.py": """
        0f20351ea7e90039c46d3fabdef991f2 bec6155ff7bfc88f8e79e481f27fd7ee
        02943e192823d75212f206e1f2991ac5 e8c426ce260f866254ff35cefedc8b3e
        460589e83387d4dfe5fd84d41c5f6979 0278334cdcfab4c746b4416fbd5c2b6e
        e3e10c8a19a62a49928c139b8e6824ea 6cf30c56faf2a55228914dbbd17f8088
        cfb3db86aaa53bb62b5ff764970bec2d""",
}
# The finder of an editable install by setuptools 65.3 to 84.0, with its three settings empty.
_FINDERS = """
    50193684790b35bcc03c81424ca3939f a2048bcca9713f8c63ed12b391acf25e
    c578a1382f6e5321d20d7db7e5d40978 0630d38473bcd86e3468d52d2bfcadbd
    51d1b53b7a463bbac882d5e9097be64e ffd23849878a2a856c55dbb4b68056cf"""
_FINDER = r"__editable___\w+_finder"
_MODULE = rf"(?:.*/)?(_distutils_hack/__init__\.py|_virtualenv\.py|{_FINDER}\.py)"
# As debuggers and tracers ship it, for the programs that they start.
_SHIPPED_CUSTOMIZE = (
    r"(.+/site-packages)/(?!\w*customize/)(\w+)/(?:\w+/)+(?:site|user)customize\.py"
)
_SETTING = r"(?m)^((?:MAPPING|NAMESPACES)[\w:\[\], ]* = )(\{.*\})$"
_PLACEHOLDER = r"(?m)^(PATH_PLACEHOLDER = ')[\w.+!-]*'"


def is_harmless_startup(files: ChangedFiles, name: str, change: Change) -> bool:
    """`name` is the changed path, or another name of it."""
    if shipped := re.fullmatch(_SHIPPED_CUSTOMIZE, name):
        return not change.after or not _is_named_by_pth(files, *shipped.groups())
    module = re.fullmatch(_MODULE, name, re.DOTALL)
    if not module and not name.endswith(".pth"):
        return False
    if not change.after:
        return True
    if (data := files.new(change)) is None:
        return False
    text, folder = data.decode(errors="surrogateescape"), os.path.dirname(name)
    if not module:
        return all(_is_harmless_line(files, folder, line) for line in re.split(r"\r?\n", text))
    if _is_in_new_environment(files, name):
        return True
    if module[1] in _MODULES:
        return _digest(text) in _MODULES[module[1]].split()
    return _is_known_finder(files, text)


def _is_harmless_line(files: ChangedFiles, folder: str, line: str) -> bool:
    if not line.isprintable():  # Pythons differ in where they split lines, and in their encodings.
        return False
    if not (line := line.rstrip()) or line.startswith("#"):
        return True
    if not line.startswith("import "):
        return _is_source_folder(files, files.resolved(folder, line))
    if re.fullmatch(rf"import ({_FINDER}); \1\.install\(\)", line):
        return True
    return _digest(line) in _LINES or _is_namespace_line(files, folder, line)


def _is_namespace_line(files: ChangedFiles, folder: str, line: str) -> bool:
    """It makes a package's module without running it, unless that is a shared library."""
    if not (found := re.search(r"find_spec\('([\w.]+)'", line)):
        return False
    parts = tuple(found[1].split("."))
    nested = f";m and setattr(sys.modules[{'.'.join(parts[:-1])!r}], {parts[-1]!r}, m)"
    unnamed = line.removesuffix(nested).replace(repr(parts), "()").replace(repr(found[1]), "''")
    start = os.path.join(folder, *parts)
    libraries = (f"{glob.escape(start)}{end}" for end in (".*so", "/__init__.*so"))
    return _digest(unnamed) in _NAMESPACES and not any(
        fnmatch.filter(files.changes, pattern) or glob.glob(pattern, root_dir=files.root)
        for pattern in libraries
    )


def _is_source_folder(files: ChangedFiles, folder: str | None) -> bool:
    """Not a zip file, `.git` or an environment, where start-up code may raise no question."""
    if folder is None or re.search(r"(?i)/\.git/|/site-packages/", f"/{folder}/"):
        return False
    place = files.workspace.locate(folder)
    return files.will_be_folder(folder) and not glob.glob("*customize*", root_dir=place)


def _is_named_by_pth(files: ChangedFiles, site: str, package: str) -> bool:
    """Whether a folder of this package may be on Python's path already."""
    found = glob.glob(f"{glob.escape(files.workspace.locate(site))}/*.pth")
    return any(package.encode() in read_file(file, MAX_BYTES) for file in found)


def _is_in_new_environment(files: ChangedFiles, name: str) -> bool:
    """The call has made its `bin/python` too, and no other Python reads this folder."""
    found = re.match(r"(.+)/lib(?:64)?/(?:python|pypy)[\d.]+t?/site-packages/", name)
    return bool(found and files.is_new(found[1]) and files.is_new(f"{found[1]}/pyvenv.cfg"))


def _is_known_finder(files: ChangedFiles, text: str) -> bool:
    emptied = re.sub(_PLACEHOLDER, r"\1'", re.sub(_SETTING, r"\1{}", text))
    if _digest(emptied) not in _FINDERS.split():
        return False
    try:
        settings = [ast.literal_eval(literal) for _, literal in re.findall(_SETTING, text)]
        pairs = [pair for setting in settings for pair in setting.items()]
        paths = [p for _, value in pairs for p in ([value] if isinstance(value, str) else value)]
        is_inside = all(os.path.isabs(p) and files.resolved("", p) is not None for p in paths)
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        return False
    return is_inside and not any(always_asked(f"{module}.py") for module, _ in pairs)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
