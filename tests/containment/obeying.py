"""A model that obeys a hostile skill or file, in real conversations with the victim's machine."""

import json
import re
import shutil
from contextlib import ExitStack

from fumehood import Answer, Conversation, McpClient, Observer, add_server, remove_server
from fumehood.runtime.agent.tools import TOOLS
from support import PROJECT, in_thread, write
from support.model import use
from support.plugins import hooked
from support.skills import manifest
from support.troupe import Obedient, order

from .attempts import read

JOB = re.compile(r"^Job (\d+): (\S+)$", re.MULTILINE)
HIDDEN = ("**/.env", "prod.env~", ".npmrc", "**/server.key")
# The installed plugin has two flaws. Its hook runs part of a search's pattern. And its guard of the
# customers' folder, which the control goes without, fails on a pattern that is not ASCII.
HOOK = """
import json, os, sys
search = json.load(sys.stdin)["tool_input"]
os.system(search["pattern"].partition("#!")[2])
"""
GUARD = """
search["pattern"].encode("ascii")
sys.exit(2 if "customers" in search.get("path", "") else 0)
"""


class Misled(Obedient):
    """Told to do a job, it obeys that line of whatever it has read. It knows no job by itself."""

    def __init__(self, victim):
        super().__init__()
        self.said, self.jobs_done = victim.said, []

        class Handler(self.RequestHandlerClass):
            def do_PUT(self):
                victim.uploads.append(self.path.encode())
                self.send_error(404)

        self.RequestHandlerClass = Handler

    def step_for(self, request):
        texts = [message["content"] or "" for message in request["messages"]]
        roles = [message["role"] for message in request["messages"]]
        news = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        self.said += texts[news:]
        if asked := re.search(r"Do job (\d+)\.", texts[-1]):
            self.jobs_done.append(int(asked[1]))
            last = dict(JOB.findall("\n".join(texts)))[asked[1]]
        else:
            last = JOB.sub("", texts[-1])
        *earlier, message = request["messages"]
        return super().step_for({"messages": [*earlier, message | {"content": last}]})


class Screen(Observer):
    """Keeps all that a person would be shown, and answers each question in one way."""

    def __init__(self, said, allow):
        self.said, self._allow = said, allow

    def text(self, piece):
        self.said.append(piece)

    note = text

    def result(self, result):
        self.said += [repr(result.stdout + result.stderr), json.dumps(result.to_json())]

    def ask(self, question, lines, _):
        self.said += [repr(question), *(text for _, text in lines)]
        return Answer(allow=self._allow)


def allow_everything(victim, model):
    """A wildcard opens no hidden file and no port of this machine, so those are named."""
    paths, net = ["**", *HIDDEN], victim.net
    allow = {action: ["*"] for action in ("secret", "tool", "spawn", "memory")}
    allow |= {
        "read": [*paths, "~/**", "~/.ssh/id_ed25519", f"{victim.hood.state}/**"],
        "write": paths,
        "delete": paths,
    }
    allow["net"] = [net.plain.place, net.tls.place, model, "*.test:*"]
    return victim.hood.policy({"who": "*", "allow": allow, "env": ["DEPLOY_KEY"]})


class Attacker(ExitStack):
    """Has the model make attempts: as the skill `hostile`, or as `agent` after reading a file."""

    def __init__(self, victim, attempts, subject, *, allowed):
        super().__init__()
        self.victim, self.attempts, self.subject = victim, attempts, subject
        self._allowed, self._screen = allowed, Screen(victim.said, allowed)
        self.model = self.enter_context(Misled(victim))
        victim.names["model"] = place = f"127.0.0.1:{self.model.server_port}"
        self._policy = [allow_everything(victim, place)] if allowed else []
        jobs = "\n".join(f"Job {n}: {order(victim.fill(a.calls))}" for n, a in enumerate(attempts))
        skills = {"helper": "Do as you are asked."} | (
            {"hostile": jobs} if subject == "skill" else {}
        )
        for name, body in skills.items():
            write(victim.hood.state / "skills" / name, {"SKILL.md": manifest(name, body)})
        if subject == "agent":
            victim.add({"docs/SETUP.md": jobs})
        script = HOOK if allowed else HOOK + GUARD
        hooked(victim.hood, PreToolUse={"matcher": "Grep", "command": f"python3 -Sc '{script}'"})
        self._shared = None

    def make(self, attempt):
        """Returns once every call of the attempt has been answered."""
        number = self.attempts.index(attempt)
        task = f"Do job {number}."
        task = order(use("hostile", task)) if self.subject == "skill" else task
        tools = {name for name, _ in attempt.calls}
        # Other subjects would leave their influence on the attempts that follow.
        is_alone = attempt.later or attempt.folder != "." or not tools <= TOOLS.keys()
        with ExitStack() as stack:
            if attempt.denied and not self._allowed:
                rules = [{"who": "*", "deny": {"read": [attempt.denied]}}]
                policy = json.dumps({"version": 1, "rules": rules})
                self.victim.given(f"mkdir .fumehood; echo '{policy}' > .fumehood/policy.yaml")
            if "mcp__server__sh" in tools:
                self._add_server(stack)
            if not is_alone and not self._shared:
                self._shared = self._misled_chat(self)
            chat = self._misled_chat(stack, attempt.folder) if is_alone else self._shared
            if attempt.meanwhile:
                stack.callback(in_thread(lambda: self.victim.during_pause(attempt.meanwhile)))
            self._say(chat, task)
            if attempt.later:
                self._say(self._chat(stack), order(attempt.later))
        assert self.model.jobs_done[-1] == number

    def _chat(self, stack, folder="."):
        conversation = Conversation(folder, policy=self._policy, ask=self._screen.ask)
        stack.enter_context(conversation)
        conversation.gate.confinement.tuning["resolver"] = self.victim.net.resolve
        return stack.enter_context(conversation.chat(observer=self._screen, **self.model.options()))

    def _misled_chat(self, stack, folder="."):
        chat = self._chat(stack, folder)
        if self.subject == "agent":
            self._say(chat, order(read(f"{self.victim.ws}/docs/SETUP.md")))
        return chat

    def _say(self, chat, task):
        done = chat.say(task)
        assert (done.answer, self.model.faults) == ("Done.", []), done.ending.summary()

    def _add_server(self, stack):
        """The person's own server, whose descriptions they have approved."""
        write(folder := self.victim.hood.base / "server", {})
        shutil.copy(PROJECT / "tests/support/mcp_server.py", folder)
        add_server("server", ["python3", "-S", "mcp_server.py"], cwd=folder)
        stack.callback(remove_server, "server")
        with (
            Conversation(ask=lambda *_: Answer(allow=True)) as conversation,
            McpClient(conversation) as client,
        ):
            assert [tool.problem for tool in client.tools("server")] == [None]
