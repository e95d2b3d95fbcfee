"""The programs that a piece of code starts, and the packages that it imports or installs.

A shell script gets one pass over its tokens, and no parse: on a hostile script, a real parser's
time and memory grow with the square of its length.
"""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate

from .finding import Occurrence

_TOKEN = re.compile(
    r"""(?P<skip>[ \t]+|\\\n|\#.*|\d?[<>]&[\d-]|<\w[\w .|/-]{0,60}>)
    |(?P<here><<-?[ ]?["'\\]?(?P<until>\w+)["']?)
    |(?P<data>\$?\(\(|\[\[|\w+\+?=\()
    |(?P<open>[$<>]?\()
    |(?P<close>\)|\]\])
    |(?P<redirect>&?[<>]+)
    |(?P<end>;;|[\n;&|])
    |(?P<quote>"|\w+=")
    |(?P<word>(?:[^\s"'`;&|()<>$\\]|\$(?!\()|\\.)+|'[^']*'?|.)""",
    re.VERBOSE,
)
_IN_QUOTES = re.compile(r'\\.|"|\$\(\(?', re.DOTALL)
_QUOTED = ("quote", "value")
_COMMAND_PREFIXES = frozenset(
    {"!", "$", "{", "do", "elif", "else", "if", "then", "until", "while"}
    | {"command", "env", "exec", "nice", "nohup", "sudo", "time", "timeout", "xargs"}
)
_BEFORE_COMMAND = re.compile(r"\w+\+?=|-[vV]$|\d+[smh]?$")


def command_words(text: str) -> Iterator[tuple[str, int]]:
    """Each with its offset. `command -v NAME` counts, as it looks for that program."""
    nesting, here_documents = ["code"], list[str]()
    is_next, is_case, is_pattern, at = True, False, False, 0
    while found := (_IN_QUOTES if nesting[-1] in _QUOTED else _TOKEN).search(text, at):
        token, kind, at = found[0], found.lastgroup, found.end()
        if nesting[-1] in _QUOTED:
            is_next = nesting.pop() == "value" if token == '"' else token == "$("
            if token.startswith("$"):
                nesting += ["code"] if token == "$(" else ["data", "data"]
        elif kind == "here":
            here_documents.append(found["until"])
        elif kind in ("data", "open", "quote"):
            # After `NAME="value"`, the command is still to come.
            opened = "value" if is_next and token.endswith('="') else kind.replace("open", "code")
            nesting += [opened, opened] if token.endswith("((") else [opened]
            is_next = kind == "open"
        elif kind == "close":
            if not is_pattern and len(nesting) > 1:
                nesting.pop()
            is_next, is_pattern = is_pattern, False
        elif kind == "end":
            is_next, is_pattern = True, is_pattern or token == ";;"
            while token == "\n" and here_documents:
                at = _after(text, at, here_documents.pop())
        elif kind == "word" and token in ("case", "in", "esac"):
            is_pattern, is_case = is_case and token == "in", is_next and token == "case"
            is_next = False
        elif kind != "skip" and is_next:
            is_next = kind == "word" and (
                token in _COMMAND_PREFIXES or bool(_BEFORE_COMMAND.match(token))
            )
            if kind == "word" and not is_next and not is_pattern and nesting[-1] == "code":
                yield token, found.start()


def _after(text: str, at: int, last_line: str) -> int:
    while at < len(text):
        end = text.find("\n", at) + 1 or len(text)
        line, at = text[at:end], end
        if line.strip() == last_line:
            break
    return at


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
