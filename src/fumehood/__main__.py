"""The start of the `fumehood` command, and of `python -m fumehood`."""

import os
import sys


def main() -> None:
    # `python -m` and PYTHONPATH can put the workspace on the import path. Take it off again.
    added = [".", *os.environ.get("PYTHONPATH", "").split(":")]
    try:
        here = os.getcwd()
    except FileNotFoundError:
        here = "/nonexistent"
    suspect = {os.path.normpath(os.path.join(here, folder)) for folder in added}
    suspect.discard(os.path.dirname(os.path.dirname(__file__)))
    sys.path[:] = [p for p in sys.path if p not in suspect or not f"{p}/".startswith(f"{here}/")]

    from fumehood.runtime import cli

    cli.main()


if __name__ == "__main__":
    main()
