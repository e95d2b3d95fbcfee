"""Workflow files and their expressions. Nothing here launches DBOS."""

import re
import subprocess
import sys

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import FumehoodError, Workflows
from fumehood.runtime.workflows.definition.expressions import ExpressionError, Template
from fumehood.runtime.workflows.definition.parsing import parse
from fumehood.runtime.workflows.record import Record
from fumehood.runtime.workflows.run_spec import RunSpec
from fumehood.runtime.workflows.run_state import RunState
from support import PROJECT, examples

EXAMPLE = PROJECT / "examples/workflows/release.yaml"
FAULTS = {
    "{id: b, needs: [c], run: x}\n  - {id: c, needs: [b], run: x}": "a cycle: b needs c needs b",
    "{id: b, needs: b, run: x}": "a cycle: b needs b",
    "{id: b, needs: [tset], run: x}": "unknown step 'tset'; did you mean 'test'?",
    "{id: Test, run: x}": "two steps have the id 'test'",
    "{id: b, run: x, neds: [test]}": "unknown key 'neds'; did you mean 'needs'?",
    "{id: b, run: x, env: {PATH: /x}}": "there is no `env`",
    "{id: b, run: x, with: {a=b: c}}": "`with`: 'a=b' is no name",
    "{id: b, run: echo one, two}": "unknown key 'two'; within { }, text that has a comma needs quotes",
    "{id: b, run: x, with: , if: }": "`if` is empty",
    "{id: b, agent: '" + "${{ 1 }}" * 51 + "'}": "`agent`: a text may have 50 expressions",
    "{run: x}": "`id` is missing",
    "{id: b}": "step b needs exactly one of",
    "{id: b, run: x, agent: y}": "step b needs exactly one of",
    "{id: b, approve: x, retries: 1}": "step b is an `approve` step, which takes no `retries`",
    "{id: b, run: [x]}": "`run`: write text here",
    "{id: b, run: 'echo ${{ 1 }}'}": "`run`: no value is spliced into a command",
    "{id: b, run: x, until: {run: x}}": "`max` is missing",
    "{id: b, run: x, timeout: soon}": "`timeout`: write a time like",
    "{id: b, run: x, if: 'a && b'}": "`if`: 'a && b' is not an expression; write and, or, not",
    "{id: b, run: x, if: '${{ 1 }} == 2'}": "`if`: write one expression",
    "{id: b, agent: 'a ${{ 1'}": "`agent`: a ${{ is never closed",
    "{id: b, run: x, if: steps.test.status}": "step test may not have run by then",
    "{id: b, needs: test, run: x, if: steps.test.stdout}": "unknown field 'stdout'",
    "{id: b, run: x, if: inputs.x}": "unknown input 'x'",
    "{id: b, agent: '${{ item }}'}": "unknown name 'item'",
    "{id: b, run: x, each: 'len(steps)'}": "name the step",
    "{id: b, run: x, skill: absent}": "there is no skill called 'absent'",
    "just text": "`steps` needs keys with values here",
}


def test_a_fault_is_told_with_its_file_and_line(hood):
    with Workflows() as workflows:
        for text, cause in FAULTS.items():
            hood.write({"w.yaml": f"name: w\nsteps:\n  - {{id: test, run: x}}\n  - {text}\n"})
            with pytest.raises(FumehoodError) as caught:
                workflows.check("w.yaml")
            assert str(caught.value).startswith(f"w.yaml:4: {cause}")
        aliases = f"name: &n {'n' * 50_000}\nsteps: [{'*n,' * 30}]"
        for text in (aliases, "#" * (2 << 20)):
            hood.write({"w.yaml": text})
            with pytest.raises(FumehoodError, match="1 MiB"):
                workflows.check("w.yaml")


def test_what_no_timer_or_path_can_hold_is_refused_with_its_line():
    for key, cause in (("backoff: 999999d", "at most 366d"), ('skill: "./a\\0"', "NUL")):
        with pytest.raises(FumehoodError, match=f"w:2: .*{cause}"):
            parse(f"name: w\nsteps: [{{id: a, run: x, {key}}}]", "w")


def test_a_file_as_windows_saves_it_is_the_same_workflow(hood):
    clean = EXAMPLE.read_text()
    hood.write({"w.yaml": "\ufeff" + clean.replace("needs:", "Needs:").replace("\n", "\r\n")})
    assert parse((hood.ws / "w.yaml").read_bytes().decode("utf-8-sig"), "w") == parse(clean, "w")
    assert [step.id for step in Workflows().check("w.yaml")] == [
        "find",
        "count",
        "log",
        "ok",
        "notes",
    ]


def test_the_workflows_in_the_docs_are_valid():
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (PROJECT / "docs/workflows.md").read_text())
    assert [parse(block, "docs").name for block in blocks] == ["nightly", "mend"]


def test_expressions_see_data_and_nothing_else_and_are_bounded():
    names = {"inputs": {"items": [1, 2], "text": " a\r\n\nb ", "big": "x" * 300_000}}
    for text, value in {
        "inputs.items[-1] * 2 + 1": 5,
        "lines(trim(inputs.text))": ["a", "b"],
        'json(\'{"a": {"b": [null]}}\').a.b': [None],
        "'yes' if 2 in inputs.items and not false else 'no'": "yes",
        "json('\"\\\\ud800\"')": "?",
    }.items():
        assert Template.bare(text).value(names) == value
    for text in (
        *("inputs.text.__class__", "inputs.keys", "inputs.text.upper()", "open('x')", "len", "1/0"),
        *("9 ** 9 ** 9", "1 << 99", "'a' * 99", "'%99s' % 1", "f'{1:99}'", "lambda: 1", "1e999"),
        *("[x for x in inputs.items]", "inputs.big + inputs.big", "[inputs.big] + " * 5 + "[]"),
        *(
            "-" * 900 + "1",
            "(" * 400 + "1" + ")" * 400,
            "1 + " * 400 + "1",
            "json('[' + inputs.text)",
            f"json('{'[' * 60}{']' * 60}')",
            "len(inputs.big) + " * 15 + "0",
        ),
    ):
        with pytest.raises(ExpressionError):
            Template.bare(text).value(names)


@settings(max_examples=examples(30))
@given(st.data())
def test_steps_keep_their_numbers_and_states_in_whatever_order_they_end(data):
    steps = []
    for n in range(6):
        needs = data.draw(st.lists(st.sampled_from(range(n)), max_size=2)) if n else []
        each = data.draw(st.sampled_from(["", ", each: [1, 2]"]))
        steps.append(f"{{id: s{n}, run: x, needs: {[f's{m}' for m in needs]}{each}}}")
    spec = RunSpec(name="w", workspace="/", source=f"name: w\nsteps: [{', '.join(steps)}]")
    failing = data.draw(st.sets(st.sampled_from(range(6)), max_size=2))

    def play():
        run_state, numbers = RunState(spec, {}), {}
        while run_state.pending:
            unit = run_state.pending[data.draw(st.sampled_from(sorted(run_state.pending)))]
            assert all(run_state.graph.ended[need].state == "done" for need in unit.step.needs)
            numbers[unit.name] = run_state.number(unit)
            run_state.record(unit, Record("failed" if int(unit.name[1]) in failing else "done"))
            assert RunState(spec, run_state.records).pending == run_state.pending
        assert len(set(numbers.values())) == len(numbers)
        return numbers, run_state.graph.ended, run_state.ending()

    assert play() == play()


def test_without_the_extra_a_file_is_checked_and_running_it_says_how_to_get_dbos(hood):
    script = f"""
import sys
sys.modules["dbos"] = None
from fumehood import Workflows
from fumehood.runtime.cli import main
print(len(Workflows().check({str(EXAMPLE)!r})))
sys.argv[1:] = ["workflow", "run", {str(EXAMPLE)!r}, "-i", "version=1"]
main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (125, "5\n")
    assert "pip install 'fumehood[workflows]'" in done.stderr


def test_a_stored_record_with_a_handed_key_still_loads():
    record = Record("done", output="text", checkpoints=["ab"], hosts=[], influence=[])
    assert Record.load(record.plain() | {"handed": None}) == record
