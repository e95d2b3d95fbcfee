"""The start of the `fumehood` command, and of `python -m fumehood`."""

import gc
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

    # Importing makes many objects and no garbage, and at exit none need be looked for.
    gc.set_threshold(50_000)
    from fumehood.runtime import cli

    gc.freeze()  # Or the first collection would go through all that was imported.
    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
