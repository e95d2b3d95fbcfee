import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

IMPORT_ALL = """
import gc, importlib, os, sys
gc.disable()
for module in sys.argv[1:]:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        print(error.name)
sys.stdout.flush()
os._exit(0)
"""


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("fumehood", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("fumehood.runtime.gate.steps") < order.index("fumehood.runtime.gate.gate")


def test_every_module_can_be_imported():
    """Most are imported late, by the function that needs them. Only another framework may be missing."""
    graph = grimp.build_graph("fumehood", cache_dir=None)
    command = [sys.executable, "-c", IMPORT_ALL, *sorted(graph.modules)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr, "fumehood.runtime.fleet.job" in command) == (0, "", True)
    assert set(done.stdout.split()) <= {"deepagents", "inspect_ai", "pydantic_ai"}
