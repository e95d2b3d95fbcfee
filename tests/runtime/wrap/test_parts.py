"""The parts of wrapping that need no real program."""

import os
from functools import partial

import pytest
from hypothesis import given, strategies as st

from fumehood import FumehoodError
from fumehood.runtime.cli.program_screen import ModeFilter
from fumehood.runtime.skills.skill import load
from fumehood.runtime.tools.files.access import CallFailedError, read_file
from fumehood.runtime.wrap.calls.attribution import MAIN, Attribution, Offer, Text
from support import write

BODY = " ".join(f"word{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(60))


@pytest.mark.parametrize(
    "sequence",
    [
        "\x1b]52;c;aGk=\x07",
        "\x1b]52;c;?\x1b\\",
        "\x1b[21t",
        "\x1bP$qm\x1b\\",
        "\x1b[>q",
        "\x05",
        "\x1b]8;;file:///etc/passwd\x07",
        "\x1b]1337;File=:aGk=\x07",
        "\x1b[?47h",
        "\x1b[5i",
    ],
)
def test_the_program_cannot_reach_the_clipboard_or_have_text_typed(sequence):
    drawn, screen = "\x1b[2A\x1b[31m\x1b]8;;https://example.com\x07", ModeFilter()
    passed = b"".join(screen.feed(bytes([byte])) for byte in f"a{sequence}{drawn}b".encode())
    assert passed.decode() == f"a{drawn}b"


def test_its_modes_are_off_for_a_question_and_on_again_after_it():
    screen, modes = ModeFilter(), b"\x1b[?1049h\x1b[?1000h\x1b[?2004h\x1b[>5u"
    screen.feed(modes + b"\x1b[?1004h\x1b[?1004l")
    assert screen.close().startswith(b"\x1b[<u\x1b[?1049l\x1b[?1000l\x1b[?2004l\x1b[0m")
    assert (screen.close(), screen.feed(b"x")) == (b"", modes + b"x")


def test_a_direct_read_gives_what_a_sandbox_would(hood):
    hood.repository({"plain": "text", "tracked/.env": "committed", "keys/id": "k"})
    hood.write({".env": "hidden", "tracked/.env": "edited", "private/a": "denied"})
    write(hood.home, {"outside": "outside"})
    links = {"in": "plain", "out": hood.home / "outside", "to-env": ".env", ".env.local": "keys/id"}
    for name, target in (links | {"via": "private"}).items():
        os.symlink(target, hood.ws / name)
    os.link(hood.ws / ".env", hood.ws / "hard")
    hood.git("remote", "add", "origin", "https://user:password123@example.com/r")
    policy = hood.policy({"who": "agent", "deny": {"read": ["private/**"]}})
    conversation = hood.conversation(policy=policy)

    def read(path):
        try:
            return read_file(conversation.gate, f"{hood.ws}/{path}")
        except (CallFailedError, FileNotFoundError):
            return b""

    hidden = [".env", "to-env", "hard", "keys/id", "out", "private/a", "via/a", "../home/outside"]
    assert [read(path) for path in ("plain", "in", *hidden)] == [b"text"] * 2 + [b""] * len(hidden)
    assert b"edited" not in read("tracked/.env")
    assert read(".git/config") == conversation.call("cat .git/config").stdout
    assert b"password123" not in read(".git/config")


@pytest.fixture
def attribution(hood):
    made = Attribution(hood.conversation().gate)
    folder = hood.skill("review")
    made.offer([Offer(("review",), str(folder), "For a test.", BODY, lambda: load(folder))])
    return made


def chain_of(attribution, agent=MAIN):
    chain = attribution.gate(agent).chain()
    return chain.names, chain.depth


def test_a_skill_stays_until_a_prompt_that_the_person_has_typed(attribution):
    first = Text("call-1", "\n".join(f"{n}\t{w}" for n, w in enumerate(BODY.split())), False)
    attribution.saw([Text(0, BODY[:70], False)])
    assert chain_of(attribution) == (("agent",), 0)
    attribution.saw([first])
    attribution.next_prompt("go on")
    assert chain_of(attribution) == (("agent", "skill:review"), 0)
    attribution.started("background")
    attribution.person_gave(b"go onn\x7f\r", is_typed=True)
    attribution.next_prompt("<task-notification>go on")  # This also ends the time after Enter.
    attribution.person_gave(b'{"type": "control_response"}\n', is_typed=False)
    attribution.next_prompt("a scheduled one")
    assert chain_of(attribution) == (("agent", "skill:review"), 0)
    attribution.next_prompt("go on")
    attribution.saw([first._replace(is_answered=True)])
    assert chain_of(attribution) == (("agent",), 0)
    assert chain_of(attribution, None) == (("agent", "skill:review"), 1)
    assert [s.name for s in attribution.gate(MAIN).influences] == ["skill:review"]
    attribution.saw([first._replace(place="call-2")])
    assert chain_of(attribution) == (("agent", "skill:review"), 0)


def test_each_subagent_that_preloads_a_skill_acts_under_it(attribution):
    for agent in ("first", "second"):
        attribution.person_gave(b"\r", is_typed=True)
        attribution.next_prompt("again")
        attribution.started(agent)
        attribution.saw([Text(1, BODY, False)], agent)
        assert chain_of(attribution, agent) == (("agent", "skill:review"), 1)
        attribution.stopped(agent)


def test_subagents_nest_no_deeper_than_the_policy_allows(attribution):
    for parent, child in ((MAIN, "a"), ("a", "b")):
        assert attribution.spawn(parent, "role") is None
        attribution.started(child)
    assert [chain_of(attribution, agent)[1] for agent in (MAIN, "a", "b", None)] == [0, 1, 2, 2]
    assert "may not spawn" in attribution.spawn("b", "role").message
    attribution.stopped("b")
    assert chain_of(attribution, None)[1] == 1


@given(st.lists(st.sampled_from(["\x1b", "[", "]", "52;", "?1049", "h", "\x07", "c", "\\", "0;"])))
def test_no_output_puts_a_clipboard_sequence_together(pieces):
    screen = ModeFilter()
    assert b"\x1b]52" not in b"".join(screen.feed(piece.encode()) for piece in pieces)


def test_a_workspaces_skill_that_has_become_a_symlink_shows_no_folder_of_the_host(hood):
    attribution, folder = Attribution(hood.conversation().gate), hood.ws / "skills/review"
    attribution.offer(
        [Offer(("review",), str(folder), "", BODY, partial(load, folder), str(hood.ws))]
    )
    folder.parent.mkdir()
    folder.symlink_to(hood.skill("review"))
    with pytest.raises(FumehoodError, match="now leads out of the workspace"):
        attribution.activate(attribution.named("review"))
