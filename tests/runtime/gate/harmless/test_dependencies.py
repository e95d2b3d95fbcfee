"""Installing and building raise no question. What the host would run is still asked about."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from fumehood.policy import always_asked
from fumehood.runtime.gate.applying import settle
from support import write
from support.questions import asked, each_is_asked_about

PYTHON = Path(sys.base_prefix, "bin/python3")
SITE = f".venv/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
PROJECT = {
    "pyproject.toml": '[project]\nname = "words"\nversion = "1"\n'
    '[tool.setuptools]\npackages = ["words"]\n',
    "words/__init__.py": "",
    "src/a.py": "",
}
# What an editable install and a namespace package put into site-packages, by setuptools itself.
INSTALL = """
import os
from setuptools.command.editable_wheel import _finder_template
from setuptools.namespaces import Installer

os.makedirs("wheel/space/b")

def put(name, text):
    with open(f"wheel/{name}", "w") as file:
        file.write(text)

finder, here = "__editable___words_1_finder", os.getcwd()
put(f"{finder}.py", _finder_template("__editable__.words-1.finder", {"words": here + "/words"}, {}))
put("__editable__.words-1.pth", f"import {finder}; {finder}.install()")
put("a-nspkg.pth", Installer()._gen_nspkg_line("space") + Installer()._gen_nspkg_line("space.b"))
put("paths.pth", f"# A comment\\r\\n{here}/src\\r\\n../../../..\\n")
"""


@pytest.fixture
def installed(hood):
    """What the installers of this test's own environment have put there."""
    own = Path(sys.prefix, SITE.removeprefix(".venv/"))
    write(hood.ws, PROJECT)
    subprocess.run([sys.executable, "-c", INSTALL], cwd=hood.ws, check=True)
    shutil.copytree(own / "_distutils_hack", hood.ws / "wheel/_distutils_hack")
    shutil.copy(own / "distutils-precedence.pth", hood.ws / "wheel")


def test_making_filling_and_removing_an_environment_raises_no_question(hood, installed):
    hood.ok(f"{PYTHON} -m venv --without-pip .venv")
    write(hood.ws / "wheel", {"debugger/_vendored/start/sitecustomize.py": "run"})
    hood.ok(f"cp -r wheel/* {SITE}")
    found = hood.ok("cd /; $OLDPWD/.venv/bin/python -c 'import words, a; print(words.__file__)'")
    assert found == f"{hood.ws}/words/__init__.py\n"

    finder = f"{SITE}/__editable___words_1_finder.py"
    for edit in ("$ a import os", "s/^MAPPING.*{/&print(): 1, /", "s/{.words.:/{'sitecustomize':/"):
        assert asked(hood, ["sed", "-i", edit, finder]) == [finder]
    library = f"touch {SITE}/space.abi3.so; cp {SITE}/a-nspkg.pth {SITE}/b-nspkg.pth"
    assert asked(hood, library) == [f"{SITE}/b-nspkg.pth"]
    hood.ok("rm -r .venv")


def test_what_python_would_run_in_the_users_environment_is_asked_about(hood):
    write(
        original := hood.base / "project", {f"{SITE}/a.py": "", ".venv/pyvenv.cfg": "", **PROJECT}
    )
    write(original, {"a.zip": "PK", "old/sitecustomize.py": ""})
    write(original / SITE, {"used.pth": "used/a\n", "used/a/b.py": ""})
    debugger = f"{SITE}/debug/a"
    pth, known = f"{SITE}/a.pth", f"echo 'import _virtualenv' > {SITE}/_virtualenv.pth"
    twins = {
        f"echo 'import os; os.system(\"run\")' > {pth}": pth,
        f"printf 'import\\tos' > {pth}": pth,
        f"printf '# a\\rimport os' > {pth}": pth,
        f"printf '# a\\fimport os' > {pth}": pth,
        f"echo 'import _virtualenv; import os' > {pth}": pth,
        f"echo /tmp > {pth}": pth,
        f"echo $PWD/a.zip > {pth}": pth,
        f"echo $PWD/old > {pth}": pth,
        f"ln -s /usr/lib out; echo $PWD/out > {pth}": pth,
        f"git init -q; echo $PWD/.git/refs > {pth}": pth,
        f"echo $PWD/src > {pth}; ln {pth} notes": pth,
        f"echo $PWD/src > {pth}; touch src/sitecustomize.py": "src/sitecustomize.py",
        f"{known}; echo run > {SITE}/_virtualenv.py": f"{SITE}/_virtualenv.py",
        f"mkdir -p {debugger}; touch {debugger}/sitecustomize.py; echo debug/a > {pth}": pth,
        f"touch {SITE}/used/a/sitecustomize.py": f"{SITE}/used/a/sitecustomize.py",
        f"{known}; echo run > src/_virtualenv.py": "src/_virtualenv.py",
        f"cd {SITE}; mkdir _distutils_hack; echo run > _distutils_hack/__init__.py": (
            f"{SITE}/_distutils_hack/__init__.py"
        ),
        f"echo '*' > .venv/.gitignore; touch {SITE}/sitecustomize.py": f"{SITE}/sitecustomize.py",
    }
    each_is_asked_about(hood, original, twins)


def test_a_new_environment_may_have_any_version_of_an_installers_module_but_no_unknown_line(hood):
    make = f"{PYTHON} -m venv --without-pip .venv; cd {SITE}; echo 'pass' > _virtualenv.py"
    assert asked(hood, f"{make}; echo 'import os' > a.pth") == [f"{SITE}/a.pth"]
    hood.ok(f"{make}; printf 'import _virtualenv' > _virtualenv.pth")


def test_npm_installs_and_removes_a_package_that_ships_listed_names(hood):
    names = "test/.env .github/workflows/a.yml CLAUDE.md .claude/settings.local.json test/a.key"
    manifest = json.dumps({"name": "tiny", "version": "1.0.0"})
    write(hood.base / "package", {"package.json": manifest, **dict.fromkeys(names.split(), "a")})
    with tarfile.open(hood.ws / "tiny.tgz", "w:gz") as archive:
        archive.add(hood.base / "package", "package")
    hood.write({"package.json": "{}", "test/.env": "KEY=real", "node_modules/.env": "KEY=real"})
    policy = hood.policy({"who": "agent", "deny": {"write": ["**/CLAUDE.md"]}})
    install = "npm install --offline --no-audit ./tiny.tgz"
    assert hood.call(install, policy=policy).outcome == "refused"
    hood.ok(install)
    assert hood.ok("cat test/.env node_modules/.env node_modules/tiny/test/.env; true") == "a"
    hood.ok("rm -r node_modules/tiny")


def test_a_folders_name_exempts_nothing_that_the_host_would_run():
    shipped = """
        node_modules/a/AGENTS.md node_modules/@a/b/.claude/settings.json v/site-packages/a/CLAUDE.md
        build/_deps/fmt-src/.github/workflows/a.yml vendor/github.com/a/b/AGENTS.md
        go/pkg/mod/golang.org/x/a@v1/.vscode/tasks.json"""
    run = """
        .claude/skills/node_modules/a/SKILL.md .vim/plugin/site-packages/a.vim node_modules/a/.envrc
        .github/actions/a/node_modules/b/index.js .husky/vendor/a/b/c .config/nvim/_deps/a-src/a.lua
        node_modules/a/.git/hooks/post-merge node_modules/CLAUDE.md vendor/a/.claude/settings.json
        node_modules/a/.fumehood/policy.yaml target/CLAUDE.md build/_deps/a-src/a.pth
        pkg/mod/.vscode/tasks.json"""
    assert [path for path in shipped.split() if always_asked(path)] == []
    assert [path for path in run.split() if not always_asked(path)] == []


def test_clearing_build_output_raises_no_question_and_clearing_source_does(hood):
    many = {f"{top}/a/{n}": "" for top in ("target", "out", "src") for n in range(110)}
    hood.repository(many | {".gitignore": "out\n"})
    hood.git("rm", "-rq", "--cached", "target", "out")
    hood.write({"target/CACHEDIR.TAG": ""})
    hood.ok("rm -r target out")
    hood.ok("echo src >> .gitignore; touch src/CACHEDIR.TAG")
    assert len(asked(hood, "rm -r src")) >= 110


def test_a_file_that_another_sandbox_could_still_change_is_judged_as_stored(hood, monkeypatch):
    freeze = settle._freeze

    def changed_meanwhile(state, report, changes):
        status = os.stat(place := report.staged.locate("a.pth"))
        Path(place).write_text("import os\n")
        os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
        report.is_private = False
        return freeze(state, report, changes)

    with monkeypatch.context() as patch:
        patch.setattr(settle, "_freeze", changed_meanwhile)
        assert asked(hood, "echo '# A note.' > a.pth") == ["a.pth"]
    hood.ok("echo '# A note.' > a.pth")
