"""Every figure about calls, as a table and a plot. `scripts/bench` runs this."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import verdict
from bench import Bench, Row
from call import from_cold, on_bubblewrap, on_docker
from scale import by_age, by_changes, by_workspace


def by_rules(_: Bench, **__: object) -> Iterator[Row]:
    many, few = verdict.measure()
    yield Row("a verdict at 10,000 rules / 10", many * 1e6, few * 1e6, 3, "µs")


# `by_age` comes before the parts that make this process large.
PARTS = (on_bubblewrap, on_docker, from_cold, by_age, by_rules, by_workspace, by_changes)


def main() -> None:
    names = [part.__name__ for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--image", required=True)
    parser.add_argument("--codex")
    parser.add_argument("--json", type=Path, help="also write the rows there")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {unknown.pop()}")

    rows = []
    for part in PARTS:
        if part.__name__ in (options.parts or names):
            with tempfile.TemporaryDirectory() as folder, Bench(Path(folder)) as bench:
                for row in part(bench, image=options.image, codex=options.codex):
                    print(row, flush=True)
                    rows.append(asdict(row))
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
