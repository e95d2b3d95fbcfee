import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from fumehood.deepagents import FumehoodBackend

RELATIVE = "it wants relative paths, and deepagents' protocol absolute ones"
OUTDATED = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it wants folders, and deepagents' own glob gives files",
    "test_write_existing_file_fails": "deepagents' protocol says that a write overwrites",
}


@pytest.fixture(autouse=True)
def expected(request):
    if reason := OUTDATED.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


class TestDeepagents(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, shared):
        return FumehoodBackend(shared)
