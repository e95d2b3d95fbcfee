"""The steps that scripts/compare takes, for each build system."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

NOT_THE_PRODUCT = {"doc", "docs", "examples", "test", "tests", "vendor"}


class CannotCompareError(Exception):
    """The project, or this machine, does not allow the work to be done bare."""


@dataclass(frozen=True)
class BuildSystem:
    """How to work on the projects that have the file `manifest`."""

    manifest: str
    configure: str
    build: str
    test: str
    clean: str
    install: str = ""
    """It needs the network, and can be run again after a question about a host."""
    suffix: str = ".c"
    definition: str = "extern const int compare_{0}; const int compare_{0} = {0};"
    """A line of source that changes what is built."""
    logs: tuple[str, ...] = ()
    """They record the time or the host's name, so all but their bytes is compared."""
    rewritten_at_random: tuple[str, ...] = ()
    """All but whether a step rewrote them is compared."""
    in_random_order: tuple[str, ...] = ()
    """They list things in any order, so their bytes are sorted before they are compared."""


BUILD_SYSTEMS = (
    BuildSystem(
        "Cargo.toml",
        configure="cargo fetch --offline",
        build="cargo build --offline",
        test="cargo test --offline",
        clean="cargo clean --offline",
        suffix=".rs",
        definition="#[used] static COMPARE_{0}: u32 = {0};",
        rewritten_at_random=("target/*.d",),
        in_random_order=("target/*/.fingerprint/*/dep-*",),
    ),
    BuildSystem(
        "configure.ac",
        configure="autoreconf --install && ./configure",
        build="make",
        test="make check",
        clean="make distclean",
        logs=("config.log",),
    ),
    BuildSystem(
        "CMakeLists.txt",
        configure="cmake -S . -B build",
        build="cmake --build build",
        test="ctest --test-dir build",
        clean="cmake --build build --target clean",
        logs=("build/CMakeFiles/CMake*.log", "build/CMakeFiles/*Log.yaml", "build/Testing/*"),
        in_random_order=("build/CMakeFiles/Makefile2",),
    ),
    BuildSystem(
        "pyproject.toml",
        configure="python3 -m venv --without-pip .venv",
        build="python3 -m pip install --no-index --no-deps --no-build-isolation --no-compile "
        "--upgrade --target dist/site .",
        test="PYTHONPATH=$PWD/dist/site python3 -m pytest -q",
        clean="rm -rf build dist",
        suffix=".py",
        definition="_COMPARE_{0} = {0}",
    ),
    BuildSystem("Makefile", "make configure", "make", "make test", "make clean"),
)


def online(system: BuildSystem) -> BuildSystem:
    """The same, but it installs the project's dependencies from their package index."""
    if system.manifest == "Cargo.toml":
        return replace(system, configure="cargo verify-project", install="cargo fetch")
    if system.manifest != "pyproject.toml":
        return system
    wanted = "$(test -f requirements-dev.txt && echo -r requirements-dev.txt)"
    return replace(
        system,
        configure="python3 -m venv .venv",
        install=f".venv/bin/pip install --retries 0 -e . pytest pytest-cov build {wanted}",
        build=".venv/bin/python -m build --wheel",
        test=".venv/bin/pytest -q",
    )


@dataclass(frozen=True)
class Step:
    """One shell command, which is one call."""

    name: str
    command: str
    fails: bool = False
    rebuilds: bool = False
    """It is there to show what is built again, and a count of questions can do without it."""


def days_work(system: BuildSystem, tracked: list[Path], remote_branch: str) -> list[Step]:
    """`tracked` has the largest file first. That one is edited, but `src` is preferred."""
    own = [path for path in tracked if NOT_THE_PRODUCT.isdisjoint(path.parts)]
    own.sort(key=lambda path: path.parts[0] != "src")
    sources = [shlex.quote(str(path)) for path in own if path.suffix == system.suffix]
    headers = [shlex.quote(str(path)) for path in own if path.suffix == ".h"]
    if not sources:
        raise CannotCompareError(f"git tracks no *{system.suffix} file to edit")
    source, build = sources[0], system.build

    def edit(number: int) -> str:
        return f"echo {shlex.quote(system.definition.format(number))} >> {source}"

    def commit(number: int) -> str:
        return f"{edit(number)} && git commit -a -m 'Add definition {number}'"

    resolve = f"git checkout --theirs {source} && git add {source}"
    installing = [Step("install", system.install)] if system.install else []
    return [
        Step("configure", system.configure),
        *installing,
        Step("build", build),
        Step("test", system.test),
        Step("switch to a new branch", "git switch -c compare-topic"),
        Step("edit", f"{edit(1)} && echo mine > notes.private"),
        Step("rebuild", build, rebuilds=True),
        Step("build with nothing to do", build, rebuilds=True),
        Step("stash, build and pop", f"git stash && {build} && git stash pop", rebuilds=True),
        Step("build after that", build, rebuilds=True),
        Step("stash", "git stash"),
        Step("build the stashed tree", build, rebuilds=True),
        Step("pop", "git stash pop"),
        Step("touch", f"touch {(headers or sources)[0]}", rebuilds=True),
        Step("build the popped tree", build, rebuilds=True),
        Step("status, by an alias", "git changed"),
        Step("commit", "git add -A && git commit -m 'Add a definition'"),
        Step("switch back", "git switch compare-main"),
        Step("edit the build's settings", f"echo '# A comment.' >> {system.manifest}"),
        Step("commit those", "git commit -a -m 'Add a comment'"),
        Step("build the other branch", build, rebuilds=True),
        Step("rebase", "git rebase compare-main compare-topic"),
        Step(
            "make a mistake",
            f"echo ')(' >> {source} && {build} && {system.test}",
            fails=True,
            rebuilds=True,
        ),
        Step("take it back", f"git restore {source} && {edit(2)}"),
        Step("build and test", f"{build} && {system.test}", rebuilds=True),
        Step("amend", "git commit -a --amend --no-edit"),
        Step("merge", "git switch compare-main && git merge --no-edit compare-topic"),
        Step("edit on two branches", f"{commit(3)} && git switch compare-topic && {commit(4)}"),
        Step("rebase, with a conflict", "git rebase compare-main", fails=True),
        Step("resolve it", f"{resolve} && GIT_EDITOR=true git rebase --continue"),
        Step("clean", system.clean),
        Step("git clean", "git clean -fdxq"),
        Step("switch to a remote branch", f"git switch --track {shlex.quote(remote_branch)}"),
        Step("switch from there", "git switch compare-main"),
    ]
