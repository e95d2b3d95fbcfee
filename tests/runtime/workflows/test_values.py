"""A step does what its file says, whatever an earlier step printed or `gc` forgot."""

from support.workflows import ended, flow, opened, start, states, step_of


def test_an_earlier_steps_value_is_neither_an_option_nor_code(hood):
    hood.write({"-delete": "", "kept": ""})
    name, number = {"x": "${{ steps.name.output }}"}, {"x": "${{ steps.number.output }}"}
    each = {"each": "lines(steps.name.output)"}
    refused = {
        "quoted": {"run": 'find "$INPUT_X"', "with": name},
        "item": {"run": "true && timeout 9 find ${INPUT_ITEM}", **each},
        "passed-on": {"run": 'find "$INPUT_Y"', "with": {"y": "${{ item }}"}, **each},
        "sum": {"run": "echo $(( INPUT_X + 1 ))", "with": number},
        "compared": {"run": '[[ 1 -gt "$INPUT_X" ]]', "with": number},
    }
    run = {
        "dashes": {"run": 'cat -- "$INPUT_ITEM" "./$INPUT_ITEM"; echo "$INPUT_ITEM"', **each},
        "meant": {"run": 'ls "$INPUT_X"', "with": {"x": "-l"}},
        "text": {"run": 'echo "$((1 + 1))$INPUT_X"', "with": number},
        "control": {"run": "n=$INPUT_X; mkdir in; cd in; echo $((n))", "with": number},
    }
    first = [{"id": "name", "run": "echo -delete"}, {"id": "number", "run": "echo 'a[$(touch ran)]'"}]  # fmt: skip
    later = [{"id": key, "needs": ["number"], **step} for key, step in (refused | run).items()]
    done = opened(hood).run(flow(hood, *first, *later))
    assert {key for key, state in states(done).items() if state != "done"} == set(refused)
    assert "find would take INPUT_X for an option" in step_of(done, "quoted").why
    assert sorted(hood.snapshot()) == ["-delete", "in", "in/ran", "kept"]


def test_a_step_is_not_run_again_because_its_checkpoint_is_gone(hood):
    file = flow(hood, {"id": "a", "run": "echo a >> log #a"})
    assert ended(start(hood, "run", file, dies_at="after changes a")) < 0
    assert (hood.cli("gc", "--keep-days", "0").returncode, hood.json("log")) == (0, [])
    workflows = opened(hood)
    assert (workflows.resume(workflows.runs()[0].id).state, hood.read("log")) == ("done", "a\n")
