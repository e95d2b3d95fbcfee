"""Every figure about calls, as a table and a plot. `scripts/bench` runs this."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import large
import verdict
from bench import Bench, Row
from call import from_cold, on_bubblewrap, on_docker
from scale import by_age, by_workspace


def by_rules(_: Bench, **__: object) -> Iterator[Row]:
    many, few = verdict.measure()
    yield Row("a verdict at 10,000 rules / 10", many * 1e6, few * 1e6, 3, "µs")


# `by_age` comes before the parts that make this process large.
PARTS = (on_bubblewrap, on_docker, from_cold, by_age, by_rules, by_workspace, *large.PARTS)


def main() -> None:
    names = [part.__name__ for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"any of {', '.join(names)}; large for the last {len(large.PARTS)}; by default all"
    parser.add_argument("parts", nargs="*", help=text)
    parser.add_argument("--image", required=True)
    parser.add_argument("--codex")
    parser.add_argument("--json", type=Path, help="also write the rows there")
    text = "a project for cargo_build, with its crates vendored"
    parser.add_argument("--cargo", type=Path, metavar="PATH", help=text)
    text = "multiplies the sizes of large changes; the targets are for 1"
    parser.add_argument("--scale", type=float, default=1, help=text)
    options = parser.parse_intermixed_args()
    chosen = set(options.parts or names)
    if unknown := chosen - {*names, "large"}:
        parser.error(f"there is no part {unknown.pop()}")
    if "large" in chosen:
        chosen |= {part.__name__ for part in large.PARTS}
    if options.cargo and not (options.cargo / "Cargo.toml").is_file():
        parser.error(f"there is no Cargo.toml in {options.cargo}")
    if not 0.001 <= options.scale <= 10:
        parser.error("--scale must be from 0.001 to 10")

    rows = []
    for part in PARTS:
        if part.__name__ in chosen:
            with tempfile.TemporaryDirectory() as folder, Bench(Path(folder)) as bench:
                for row in part(bench, **vars(options)):
                    print(row, flush=True)
                    rows.append(asdict(row))
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
