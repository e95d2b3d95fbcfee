"""Python's bytecode is cached for one chain, and never changes a result."""

import os
import sys

import pytest

from support import write

# It prints the module's value, after "compiled" if its source had to be.
_IMPORT = """python3 -c '
import sys
sys.path.append("{folder}")
sys.addaudithook(lambda e, a: e == "compile" and "{name}.py" in str(a[1]) and print("compiled"))
import {name}
print({name}.VALUE)'"""


def importing(name, folder="."):
    return _IMPORT.format(name=name, folder=folder)


@pytest.fixture
def cached(backend, has_overlay):
    if not has_overlay:
        pytest.skip("this bubblewrap has no --overlay")
    return backend


def test_a_source_is_compiled_once_for_each_chain_and_content(cached):
    hood, command = cached, importing("mod")
    hood.write({"mod.py": "VALUE = 1\n"})
    before, status = hood.snapshot().keys(), (hood.ws / "mod.py").stat()
    assert [hood.ok(command), hood.ok(command)] == ["compiled\n1\n", "1\n"]
    assert hood.snapshot().keys() == before
    assert hood.ok(command, skill=hood.skill()) == "compiled\n1\n"

    hood.write({"mod.py": "VALUE = 2\n"})  # Python itself looks only at the size and the time.
    os.utime(hood.ws / "mod.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hood.ok(command) == "compiled\n2\n"


def test_a_read_only_source_is_cached_until_the_policy_changes(hood):
    write(hood.base / "lib", {"mod.py": "VALUE = 'Kept-Constant'\n"})
    rule = {"who": "agent", "allow": {"read": [f"{hood.base}/lib/**"]}}
    command, policy = importing("mod", hood.base / "lib"), hood.policy(rule)
    assert hood.ok(command, policy=policy) == "compiled\nKept-Constant\n"
    assert hood.ok(command, policy=policy) == "Kept-Constant\n"
    search = "grep -rl Kept-Constant ~ | wc -l"
    assert [hood.ok(search, policy=policy), hood.ok(search)] == ["1\n", "0\n"]


def test_installed_bytecode_is_used_and_unchecked_bytecode_is_not_kept(hood):
    hood.write({"mod.py": "VALUE = 'source'\n", "other.py": "VALUE = 'planted'\n"})
    plant = (
        "import py_compile as p, importlib.util as u, os; "
        "p.compile('other.py', u.cache_from_source(os.path.abspath('mod.py')), "
        "invalidation_mode=p.PycInvalidationMode.UNCHECKED_HASH)"
    )
    assert hood.ok(f'python3 -c "{plant}"; {importing("mod")}') == "planted\n"
    assert hood.ok(importing("mod")) == "compiled\nsource\n"
    assert hood.ok(importing("bisect").replace(".VALUE", ".__name__")) == "bisect\n"


def test_pytests_rewritten_modules_are_cached(hood, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    hook = 'lambda e, a: e == "compile" and "test_it.py" in str(a[1]) and print("compiled")'
    hood.write(
        {"conftest.py": f"import sys\nsys.addaudithook({hook})\n", "test_it.py": "def test(): pass"}
    )
    command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -qs"
    assert ["compiled" in hood.ok(command) for _ in range(2)] == [True, False]


def test_compiling_by_hand_neither_reads_nor_fills_the_cache(hood):
    hood.write({"mod.py": "VALUE = __debug__\n"})
    optimize = (
        "import py_compile as p, importlib.util as u, os; source = os.path.abspath('mod.py'); "
        "p.compile(source, u.cache_from_source(source), optimize=1)"
    )
    assert hood.ok(f'python3 -c "{optimize}"; {importing("mod")}') == "False\n"
    assert [hood.ok(importing("mod")) for _ in range(2)] == ["compiled\nTrue\n", "True\n"]
    assert hood.ok('python3 -m compileall -q "$PWD"; ls __pycache__').startswith("mod.cpython-")
