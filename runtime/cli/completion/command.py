"""`fumehood completion`, and the answers to the script that it prints.

Guarantees: a word is offered only if no shell reads any of its characters as syntax, and no
description has a control code; and whatever goes wrong, nothing is printed in the person's line.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
)

from ..output import one_line
from . import names

VARIABLE = "_FUMEHOOD_COMPLETE"
_WORD = re.compile(r"[\w./][\w./:@+-]{0,300}")
_MOST = 500
_FILES = "file files policy old new paths source command result"
_SOURCES: dict[str, names.Source] = {
    # By a parameter's name; or, which comes first, by the words of the command and that name.
    "question_id": names.questions,
    "grant_id": names.grants,
    "approvals allow only": names.asked_paths,
    "approvals allow without": names.asked_paths,
    "checkpoint_id": names.checkpoints(False, True),
    "undo checkpoint_id": names.checkpoints(False),
    "redo checkpoint_id": names.checkpoints(True),
    "audit call": names.checkpoints(False, True),
    "recover call_id": names.recoverable,
    **dict.fromkeys(
        ("conversation", "conversation_id", "conversation_ids", "agents words"), names.conversations
    ),
    "run_id": names.runs,
    "skill": names.skills,
    "skills": names.skills,
    **{f"skill {verb} name": names.skills for verb in ("show", "scan", "deps")},
    **{f"skill {verb} name": names.installed("skill") for verb in ("rollback", "accept")},
    "skill names": names.installed("skill"),
    "plugin name": names.installed("plugin"),
    "plugin names": names.installed("plugin"),
    "secret name": names.secrets,
    **{
        f"schedule {verb} name": names.schedules
        for verb in ("show", "pause", "resume", "history", "run", "remove")
    },
}


class _Named(click.types.StringParamType):
    """Completes to a source's names. Where a path may stand instead, to files if none fits."""

    def __init__(self, source: names.Source, *, or_path: bool) -> None:
        self._source, self._or_path = source, or_path

    def shell_complete(
        self, ctx: click.Context, _: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        found = dict[str, str]()
        with contextlib.suppress(Exception):  # There may be no state, or one that is too new.
            for name, text in self._source(ctx):
                if name.startswith(incomplete) and _WORD.fullmatch(name) and len(found) < _MOST:
                    found.setdefault(name, text)
        items = [CompletionItem(name, help=text) for name, text in found.items()]
        return items or ([CompletionItem(incomplete, "file")] if self._or_path else [])


class _Bash(BashComplete):
    """Bash splits a word at `:` and `=`, and replaces only what follows the last of them."""

    def source(self) -> str:
        return ShellComplete.source(self)  # click would run the first `bash` on PATH.

    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        words = re.sub("\0:\0?", ":", "\0".join([*args, incomplete])).replace("\0=\0", "\0")
        *args, incomplete = words.split("\0")
        self._typed = incomplete[: incomplete.rfind(":") + 1]
        return args, incomplete

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value.removeprefix(self._typed) if item.type == 'plain' else ''}"


_SHELLS: dict[str, type[ShellComplete]] = {"bash": _Bash, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands, ids and names.

    \b
    bash, in ~/.bashrc:               eval "$(fumehood completion bash)"
    zsh, in ~/.zshrc after compinit:  eval "$(fumehood completion zsh)"
    fish, in config.fish:             fumehood completion fish | source
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "fumehood", VARIABLE).source())


def complete(root: click.Group) -> None:
    """Answers the script, in place of click's own `shell_complete`."""
    with contextlib.suppress(Exception, KeyboardInterrupt):
        name, _, wish = os.environ[VARIABLE].partition("_")
        shell = _SHELLS[name](root, {}, "fumehood", VARIABLE)
        if wish == "source":
            click.echo(shell.source())
            return
        args, incomplete = shell.get_completion_args()
        for words, command in _commands(root, args):
            for parameter in command.params:
                _give_type(parameter, words)
        if args or incomplete:
            items = shell.get_completions(args, incomplete)
        else:  # Their descriptions would take an import of every command.
            items = [CompletionItem(name) for name in root.list_commands(click.Context(root))]
        for item in items:
            if item.value.isprintable():  # A file's item has what was typed.
                item.help = one_line((item.help or "").replace(",", ""), 60)
                click.echo(shell.format_completion(item))


def _commands(
    command: click.Command, args: list[str], words: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], click.Command]]:
    """Those that the line may name. Only their modules are imported."""
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        known = command.list_commands(context)
        for place, (earlier, word) in enumerate(itertools.pairwise(["", *args]), 1):
            if earlier != "-C" and word in known and (below := command.get_command(context, word)):
                yield from _commands(below, args[place:], (*words, word))
                return


def _give_type(parameter: click.Parameter, words: tuple[str, ...]) -> None:
    keys = (" ".join((*words[:n], parameter.name or "")) for n in range(len(words), -1, -1))
    if source := next((_SOURCES[key] for key in keys if key in _SOURCES), None):
        parameter.type = _Named(source, or_path="|PATH" in (parameter.metavar or ""))
    elif parameter.metavar == "DIR":
        parameter.type = click.Path(file_okay=False)
    elif parameter.metavar == "FILE" or parameter.name in _FILES.split():
        parameter.type = click.Path()
