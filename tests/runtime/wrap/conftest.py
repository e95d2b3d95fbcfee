import pytest

from support.wrapped import KEY, install


@pytest.fixture
def claude(hood, monkeypatch):
    install(hood, monkeypatch, "claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    return hood
