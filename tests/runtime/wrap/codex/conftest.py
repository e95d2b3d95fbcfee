import pytest

from support.wrapped import KEY, install


@pytest.fixture
def codex(hood, monkeypatch):
    install(hood, monkeypatch, "codex")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for name in ("CODEX_HOME", "CODEX_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return hood
