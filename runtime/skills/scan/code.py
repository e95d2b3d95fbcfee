"""The programs that a piece of code starts, and the packages that it imports or installs."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate

from .finding import Occurrence
from .shell import command_words

MAX_PARSED = 128 << 10
_PROGRAM = re.compile(r"[a-z][a-z0-9_+-]{0,39}(?:\.\d+)?")
# Shell keywords and builtins, and the programs that every sandbox has.
_ALWAYS_AVAILABLE = """
    alias awk basename bash bg break builtin case cat cd chmod chown cksum cmp comm command
    continue cp cut date dd declare df diff dirname disown do done du echo elif else env esac eval
    exec exit export expr false fg fi find fold for function getopts grep gunzip gzip hash head id
    if jobs join kill let ln local ls mapfile md5sum mkdir mkfifo mktemp mv nice nl nohup od paste
    popd printenv printf pushd pwd read readarray readlink readonly realpath return rm rmdir sed
    seq set setsid sh sha1sum sha256sum shift shopt sleep sort source split stat tac tail tar tee
    test then time timeout touch tr trap true tty type ulimit umask uname uniq unset until wait wc
    which while whoami xargs yes base64
"""
ALWAYS_AVAILABLE = frozenset(_ALWAYS_AVAILABLE.split())
_FUNCTION = re.compile(r"^[ \t]{0,40}(?:function +([\w-]++)|([\w-]++) *\(\))", re.MULTILINE)
_SHEBANG = re.compile(r"#! ?(?:/usr/bin/env +(?:-S +)?|\S{0,80}/)([\w.-]+)")
_STARTED = re.compile(
    r"(?:\b(?:subprocess\.\w{1,12}|Popen|os\.system|os\.popen|shutil\.which|create_subprocess_exec)"
    r"|(?<![\w.])(?:spawn|exec|execFile)(?:Sync)?)\("
    r"\s{0,40}[\[(]?\s{0,40}f?[\"'`]([\w.+-]{1,40})[ \"'`]"
    r"|\b(?:cmd|command|argv)\s{0,2}=\s{0,2}\[\s{0,40}[\"']([\w.+-]{1,40})[\"']"
)
_NODE_IMPORT = re.compile(
    r"(?:\brequire\(|\bimport\(|\bfrom |^import )[\"']((?:@[\w.-]{1,80}/)?\w[\w.-]{0,80})[/\"']",
    re.MULTILINE,
)
_NODE_BUILTINS = """
    assert async_hooks buffer child_process cluster console constants crypto dgram
    diagnostics_channel dns domain events fs http http2 https inspector module net os path
    perf_hooks process punycode querystring readline repl stream string_decoder timers tls tty url
    util v8 vm wasi worker_threads zlib
"""
NODE_BUILTINS = frozenset(_NODE_BUILTINS.split())
_INSTALL = re.compile(
    r"\b(pip3?|npm) (?:install|i)((?: +(?:-[gUq]|--(?:user|upgrade|global|save|quiet))\b)*"
    r"(?: +[\"']?[\w@][\w@/.\[\],=<>~-]{0,80}+[\"']?){1,20})"
)
_PACKAGE = re.compile(r"(?a)(?:@[\w.-]+/)?[A-Za-z0-9][\w.-]*+(?![/:])")
# Python modules whose package has another name. It is empty where many packages share a module.
_DISTRIBUTIONS = """
    Bio=biopython Crypto=pycryptodome OpenSSL=pyopenssl PIL=pillow attr=attrs azure=
    bs4=beautifulsoup4 cv2=opencv-python-headless dateutil=python-dateutil dns=dnspython
    docx=python-docx dotenv=python-dotenv ffmpeg=ffmpeg-python fitz=pymupdf
    frontmatter=python-frontmatter git=gitpython github=pygithub google=
    googleapiclient=google-api-python-client jwt=pyjwt magic=python-magic mpl_toolkits=matplotlib
    pdfminer=pdfminer.six pkg_resources=setuptools pptx=python-pptx psycopg2=psycopg2-binary
    serial=pyserial skimage=scikit-image sklearn=scikit-learn slugify=python-slugify usb=pyusb
    websocket=websocket-client whisper=openai-whisper yaml=pyyaml zmq=pyzmq
"""
DISTRIBUTIONS = dict(pair.split("=") for pair in _DISTRIBUTIONS.split())


def needs_of_code(text: str, language: str) -> Iterator[Occurrence]:
    """Also yields `import`s and `function`s, which the scanner resolves against the whole skill."""
    if shebang := _SHEBANG.match(text):
        yield from _program(shebang[1], 0)
    if language == "shell":
        yield from _of_shell(text)
    elif language in ("python", "node"):
        for found in _STARTED.finditer(text):
            yield from _program(found[1] or found[2], found.start())
    if language == "python":
        yield from _of_python(text)
    elif language == "node":
        for found in _NODE_IMPORT.finditer(text):
            if found[1] not in NODE_BUILTINS:
                yield Occurrence("package", f"npm:{found[1]}", found.start())
    if language in ("shell", "inline"):
        for found in _INSTALL.finditer(text):
            for word in found[2].split():
                if name := _PACKAGE.match(word.strip("\"'")):
                    yield Occurrence("package", f"{found[1][:3]}:{name[0].lower()}", found.start())


def _program(name: str, offset: int) -> Iterator[Occurrence]:
    if _PROGRAM.fullmatch(name) and name not in ALWAYS_AVAILABLE:
        yield Occurrence("program", name, offset)


def _of_shell(text: str) -> Iterator[Occurrence]:
    for found in _FUNCTION.finditer(text):
        yield Occurrence("function", found[1] or found[2], found.start())
    for word, offset in command_words(text):
        yield from _program(word, offset)


def _of_python(text: str) -> Iterator[Occurrence]:
    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    for line, modules in _imports(text):
        for module in (name.partition(".")[0] for name in modules):
            if module not in sys.stdlib_module_names and _PACKAGE.fullmatch(module):
                yield Occurrence("import", module, starts[line - 1])


def _imports(text: str) -> Iterator[tuple[int, Sequence[str]]]:
    """Parsing runs nothing. A fragment, or newer syntax, is read line by line."""
    try:
        if len(text) > MAX_PARSED:
            raise ValueError
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        for number, line in enumerate(text.split("\n"), 1):
            if found := re.match(
                r"\s*+(?:from (\w[\w.]*+) import |import ([\w.]++)( as \w+)?$)", line
            ):
                yield number, [found[1] or found[2]]
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield node.lineno, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.lineno, [node.module]
