"""Finding the words in command position in a shell script.

This is one pass over the tokens, and no parse: on a hostile script, a real parser's time and
memory grow with the square of its length.
"""

import re
from collections.abc import Iterator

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
