"""`fumehood mcp`: run as an MCP server, or manage the servers that a task may use."""

import json
import os
import sys
import threading
from typing import Any
from urllib.parse import urlsplit

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.api.mcp import McpClient
from fumehood.runtime.api.secrets import Secrets
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.judging.approved import pin_lines
from fumehood.runtime.host.programs import path_outside
from fumehood.runtime.tools.mcp.entry import secret_warnings
from fumehood.runtime.tools.mcp.login.stored import secret_names
from fumehood.runtime.tools.mcp.settings import add_server, list_servers, remove_server, server_name

from ..calls import conversation_options, prompts
from ..options import combine, json_option, timeout_option, wait_option, workspace, workspace_option
from ..output import print_json, print_table, say
from ..progress import pull_progress
from .formatting import pin_text

_session_options = combine(
    conversation_options,
    wait_option("With nobody to ask, wait so long for an answer from the queue."),
)


def _client(options: dict[str, Any]) -> McpClient:
    context = click.get_current_context()
    conversation = Conversation(workspace(), **prompts(None), on_pull=pull_progress(), **options)
    return context.with_resource(McpClient(context.with_resource(conversation)))


@click.group(invoke_without_command=True)
@_session_options
@timeout_option
@click.option("--no-elicit", is_flag=True, help="Put questions to the queue alone.")
@click.pass_context
def mcp(context: click.Context, /, timeout: float | None, no_elicit: bool, **options: Any) -> None:
    """Serve your skills and a sandboxed shell to an MCP client; or manage the servers you use.

    With no command, it speaks MCP on standard input and output, as in

        claude mcp add fumehood -- fumehood mcp
    """
    if name := context.invoked_subcommand:
        if timeout is not None or no_elicit or any(options.values()):
            raise click.UsageError(f"options for `{name}` go after that word")
        return
    from fumehood.runtime.mcp_server.serving import serve_mcp

    with Conversation(workspace(), **options) as conversation:
        if sys.stdin.isatty():
            say("fumehood: waiting for an MCP client on standard input; see `fumehood mcp --help`.")
        serve_mcp(conversation, timeout=timeout, elicit=not no_elicit)


@mcp.command("list")
@workspace_option
@json_option
def list_(as_json: bool) -> None:
    """The servers that you, your plugins and the workspace name. None is started."""
    servers = list_servers(workspace())
    if as_json:
        keys = ("name", "origin", "target", "problem")
        print_json([{k: getattr(s, k) for k in keys} | {"file": str(s.file)} for s in servers])
        return
    rows = [(server.name, server.origin, server.target) for server in servers if server.target]
    empty = "no server can be used." if servers else "there is no server; `mcp add` adds one."
    print_table(("NAME", "FROM", "COMMAND OR URL"), rows, empty)
    for server in (server for server in servers if server.problem):
        name = f"{server.name} is not used: " if server.target else ""
        say(f"fumehood: {shortened(f'{name}{server.problem}', 600)}.")


@mcp.command()
@workspace_option
@json_option
@click.argument("name")
def show(name: str, as_json: bool) -> None:
    """Show one server, with the lines that pin it. It is not started."""
    named = (s for s in list_servers(workspace()) if s.name == server_name(name) and s.entry)
    if (server := next(named, None)) is None:
        raise FumehoodError(f"there is no server called {name!r}", fix="fumehood mcp list")
    facts = {"name": server.name, "origin": server.origin, "file": str(server.file)}
    facts |= {"target": server.target, "problem": server.problem or ""}
    pins = pin_lines(server.plugin.subjects if server.plugin else server.subjects)
    if as_json:
        print_json(facts | {"problem": server.problem, "pin": pins})
        return
    for key, text in facts.items():
        if text:
            click.echo(f"{key:<14}{visible(text)}")
    click.echo(pin_text(pins))


def _pairs(given: tuple[str, ...], mark: str, form: str) -> dict[str, str]:
    if not all(mark in text for text in given):
        raise click.UsageError(f"write it as {form}")
    parts = (text.partition(mark) for text in given)
    return {name.strip(): value.strip() for name, _, value in parts}


@mcp.command()
@click.argument("name")
@click.argument("command", nargs=-1)
@click.option("--url", help="Where a remote server is.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="'${NAME}' stands for a secret.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="For a remote server.")
@click.option("--cwd", metavar="DIR", help="The server's own folder, which it may read.")
def add(
    name: str, command: tuple[str, ...], env: tuple[str, ...], header: tuple[str, ...], **more: Any
) -> None:
    """Add a server: `add NAME -- COMMAND...`, or `add NAME --url URL`."""
    variables, headers = _pairs(env, "=", "NAME=VALUE"), _pairs(header, ":", "'NAME: VALUE'")
    server = add_server(name, command, env=variables, headers=headers, **more)
    say(f"fumehood: added {server.name} to {visible(str(server.file))}.")
    for sentence in secret_warnings(server.entry, server.name, server.file) if server.entry else ():
        say(f"fumehood: {shortened(sentence, 600)}")
    say(f"  try   fumehood mcp tools {server.name}")


@mcp.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a server that you added, and its login."""
    remove_server(name)
    with Secrets() as secrets:
        if any(one.name in secret_names(server_name(name)) for one in secrets.stored()):
            _client({}).logout(name)
    say(f"fumehood: removed {visible(name)}.")


@mcp.command()
@_session_options
@click.argument("server")
@click.option("--scope", "scopes", multiple=True, help="Ask for this too.")
@click.option("--client-id", default="", help="Of a client that you have registered there.")
@click.option("--client-secret", is_flag=True, help="Read that client's secret from the input.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Where the browser returns.")
@click.option("--no-browser", is_flag=True, help="Only print the login page's address.")
def login(server: str, client_secret: bool, no_browser: bool, **options: Any) -> None:
    """Log in to a remote server in your browser. Its tokens go to the keyring."""
    chosen = {key: options.pop(key) for key in ("scopes", "client_id", "port")}
    if client_secret and sys.stdin.isatty():
        chosen["client_secret"] = click.prompt("The client's secret", hide_input=True, err=True)
    elif client_secret:
        chosen["client_secret"] = sys.stdin.readline(20_000).strip()

    def show(page: str) -> None:
        host = urlsplit(page).netloc
        say(f"fumehood: to let mcp:{visible(server)} act for you, log in at {host}:")
        click.echo(f"\n{page}\n", err=True)
        has_browser = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
        can_open = has_browser and not no_browser and sys.stdin.isatty()
        if can_open and click.confirm("Open it in your browser?", default=True, err=True):
            _open(page)
        say("fumehood: waiting for the browser to return. Ctrl-C gives up.")

    _client(options).login(server, show, **chosen)
    say(f"fumehood: logged in to {visible(server)}.")
    say(f"  try   fumehood mcp tools {visible(server)}")


def _open(page: str) -> None:
    import webbrowser

    os.environ["PATH"] = path_outside(os.path.realpath(workspace()))  # No planted `xdg-open`.
    threading.Thread(target=webbrowser.open, args=(page,), daemon=True).start()


@mcp.command()
@click.argument("server")
def logout(server: str) -> None:
    """Delete a server's tokens."""
    had = _client({}).logout(server)
    say(f"fumehood: {'logged out of' if had else 'there is no login to'} {visible(server)}.")


@mcp.command()
@_session_options
@json_option
@click.argument("server")
def tools(server: str, as_json: bool, **options: Any) -> None:
    """Start a server in a sandbox, and list its tools. New descriptions need your yes."""
    found = (client := _client(options)).tools(server, all_kinds=True)
    for sentence in client.warnings(server):
        say(f"fumehood: {shortened(sentence, 600)}")
    if as_json:
        keys = ("server", "name", "kind", "description", "schema", "problem")
        print_json([{key: getattr(tool, key) for key in keys} for tool in found])
        return
    rows = [
        (tool.target, f"({tool.problem})" if tool.problem else " ".join(tool.description.split()))
        for tool in found
    ]
    print_table(("TOOL", "DESCRIPTION"), rows, "it has no tool.")


@mcp.command()
@_session_options
@timeout_option
@click.argument("tool", metavar="SERVER/TOOL")
@click.argument("arguments", metavar="[JSON]", default="{}")
def call(tool: str, arguments: str, timeout: float | None, **options: Any) -> int:
    """Use one tool, as a model would, and print its answer."""
    try:
        given = json.loads(arguments)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise FumehoodError("""the arguments must be a JSON object, as in '{"path": "."}'""")
    result = _client(options).call(tool, given, timeout=timeout)
    if text := result.stdout.decode(errors="replace").removesuffix("\n"):
        safe = "\n".join(map(visible, text.expandtabs(4).split("\n")))
        click.echo(safe if sys.stdout.isatty() else text.encode())
    say(result.summary())
    return result.exit_code
