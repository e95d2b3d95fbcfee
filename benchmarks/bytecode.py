"""One pytest file through `fumehood exec`, beside bare pytest plus fumehood's start-up."""

import argparse
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
from bench import Bench, Row, in_turns, milliseconds, run


def _stand_in(root: Path) -> None:
    """The installed click, with a test file about as long as its test_options.py."""
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(click.__file__).parent, root / "src/click", ignore=skipped)
    test = """
def test_{0}():
    command = click.Command("c", params=[click.Option(["--n"], default={0})])
    result = CliRunner().invoke(command, [])
    assert not result.exception
    assert "n" in [option.name for option in command.params]
"""
    (root / "tests").mkdir()
    head = "import click\nfrom click.testing import CliRunner\n"
    (root / "tests/test_options.py").write_text(head + "".join(map(test.format, range(300))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", nargs="?", type=Path, help="a checkout of pallets/click")
    parser.add_argument("--file", default="tests/test_options.py")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    tools = Path(sys.executable).parent
    os.environ["PATH"] = f"{tools}:{os.environ['PATH']}"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    pytest = ("env", "PYTHONPATH=src", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "python", "-m", "pytest")
    pytest += ("-q", options.file)
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder)):
        bare, ours = Path(folder, "bare"), Path(folder, "ours")
        for root in (bare, ours):  # Two copies, or the sandbox would use bare pytest's bytecode.
            if options.project:
                shutil.copytree(options.project, root, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                _stand_in(root)
        inside = partial(run, tools / "fumehood", "exec", "--", cwd=ours)
        contestants = {
            "bare": partial(run, *pytest, cwd=bare),
            "start": partial(inside, "true"),
            "ours": partial(inside, *pytest),
        }
        contestants["start"]()
        first = {name: milliseconds(work) for name, work in contestants.items()}
        ms = in_turns(contestants, options.rounds, pause=0.05)
    print(Row("a pytest file, less start-up / bare", ms["ours"] - ms["start"], ms["bare"], 1.2))
    print(Row("  with start-up", ms["ours"], ms["bare"]))
    print(Row("  the first time, less start-up", first["ours"] - first["start"], first["bare"]))


if __name__ == "__main__":
    main()
