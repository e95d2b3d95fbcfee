"""An agent that writes a file back reverts no edit that it has not seen."""

import threading

from support.model import run_task, shell
from support.troupe import Troupe, spawn, wait

OLD = "if a:\n  one()\n  two()\nthree()\nfour()\n"
MINE = OLD.replace("if a", "if b")
EDITS = {
    "indented": OLD.replace("  ", "    "),
    "far": OLD.replace("four", "FOUR"),
    "shorter": OLD.replace("four()\n", ""),
    "swapped": OLD.replace("three()\nfour()", "four()\nthree()"),
    "crlf": OLD.replace("\n", "\r\n"),
}


def read(path, **part):
    return [("read", {"path": path, **part})]


def write(path, content=MINE):
    return [("write", {"path": path, "content": content})]


def contents(hood):
    return {name: entry[2].decode() for name, entry in hood.snapshot().items()}


def for_each(step):
    return [call for name in EDITS for call in step(name)]


def test_a_siblings_edit_is_kept_until_all_of_the_file_is_read_again(hood):
    hood.write(dict.fromkeys([*EDITS, "unread"], OLD))
    has_read, has_edited, kept = threading.Event(), threading.Event(), {}
    edits = for_each(lambda name: write(name, EDITS[name])) + write("unread", EDITS["indented"])
    stale = for_each(lambda name: read(name, limit=1) + write(name))
    stale += read("unread", limit=1) + write("unread")
    with Troupe(go=[spawn("a") + spawn("b"), wait(), wait(), "Done."]) as model:
        later = model.once(has_edited, stale)
        model.scripts["a"] = [model.once(has_read, edits), lambda _: has_edited.set() or "Done."]
        model.scripts["b"] = [
            for_each(read),
            lambda talk: has_read.set() or later(talk),
            lambda _: kept.update(contents(hood)) or for_each(lambda f: read(f) + write(f)),
            "Done.",
        ]
        hood.conversation().run("go", **model.options())
    assert kept == EDITS | {"unread": EDITS["indented"]}
    assert sum("read it again" in told for told in model.heard("b")) == len(kept)
    assert contents(hood) == kept | dict.fromkeys(EDITS, MINE)
    assert hood.records().questions() == []


def test_the_users_edit_is_kept_however_the_file_was_read_and_written(hood):
    names = ("tools", "shell", "part", "edited", "written", "sed", "untouched")
    hood.write(dict.fromkeys(names, OLD))
    theirs = EDITS["indented"]
    reads = read("./tools") + shell("cat shell") + read(f"{hood.ws}/part", limit=1)
    reads += read("edited") + write("written", OLD) + read("sed") + read("untouched")
    writes = write("tools") + shell(f"cat > shell <<'END'\n{MINE}END") + write("part")
    writes += [("edit", {"path": "edited", "old": "four", "new": "4"}), *write("edited")]
    writes += write("written") + shell("sed -i s/one/1/ sed")
    writes += shell("sed -i s/one/1/ untouched") + write("untouched")
    edit = dict.fromkeys(names[:-1], theirs)
    with Troupe(go=[reads, lambda _: hood.write(edit) or writes, "Done."]) as model:
        hood.conversation().run("go", **model.options())
    own = {"edited": theirs.replace("four", "4"), "sed": theirs.replace("one", "1")}
    assert contents(hood) == edit | own | {"untouched": MINE}
    assert sum("is stale" in told for told in model.heard("go")) == 5


def test_a_file_that_the_user_deleted_comes_back_only_once_that_is_known(hood):
    hood.write({"f": OLD})
    steps = read("f"), lambda: (hood.ws / "f").unlink() or write("f"), read("f") + write("f")
    model = run_task(hood.conversation(), *steps, "Done.")
    assert [call.outcome for call in model.done.calls][1::2] == ["refused", "applied"]
