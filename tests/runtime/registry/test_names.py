"""What a source cannot take over, record or leave out unsaid."""

import pytest

from fumehood import FumehoodError, Registry, list_skills
from fumehood.runtime.registry.sources import origin_of
from support import write
from support.skills import install, manifest

ALLOW = {"who": "skill:s", "allow": {"write": ["out"]}}


@pytest.mark.parametrize("where", ["user", "another project"])
def test_a_names_allows_do_not_pass_to_another_source(hood, where):
    first, second = hood.skill("s"), hood.base / "stranger"
    write(second, {"SKILL.md": manifest("s")})
    write(project := hood.base / "project", {".fumehood/x": ""})

    def rules(*rules, **more):
        folder = "state" if where == "user" else "project/.fumehood"
        hood.policy(*rules, name=f"{folder}/policy.yaml", **more)
        assert where == "user" or hood.cli("trust", "--yes", cwd=project).returncode == 0

    rules(ALLOW)
    with Registry() as registry:
        assert "gets what your policy allows" in registry.plan_install(first).steps[0].notes[0]
        for _ in range(2):
            install(first)
            registry.remove("s")
        with pytest.raises(FumehoodError, match=f"was for the one from {first}"):
            install(second)
        assert list_skills() == []
        rules({"who": "skill:s", "deny": {"write": ["out"]}})
        assert registry.plan_install(second).steps[0].notes == ()
    rules(ALLOW, skills={"s": {"source": second}})
    install(second)
    hood.ok("touch out", skill="s", workspace=project)


def test_a_token_in_a_sources_path_is_neither_taken_nor_repeated():
    for token in [
        "Xk3vP9qLm2Rt8WzA",
        "9f8a7c6e5d4b3a2f1e0d9c8b7a6f5e4d",
        "k2j4h5g6f7d8s9a0q1w2",
        "ghp_" + "a" * 36,
        "glpat-" + "b" * 20,
        "0e3f5a1c-7b2d-4c8e-9f6a-1d2c3b4a5e6f",
        "Xk3vP9qL%6d2Rt8WzA",
    ]:
        for url in ("https://example.com/{}/s.zip", "https://example.com/t/{}/s.git#v1", "http://example.com/{}"):  # fmt: skip
            with pytest.raises(FumehoodError, match="seems to hold a token") as caught:
                origin_of(url.format(token))
            assert token not in str(caught.value)
    for url in [
        "https://example.com/johnsmith19851234/MyAwesomeSkills2024.git",
        f"https://example.com/a/b/archive/{'9f8a7c6e5d' * 4}.zip",
        "https://gist.github.com/a/9f8a7c6e5d4b3a2f1e0d9c8b7a6f5e4d.git",
        "https://example.com/releases/v1.2.3/slack-gif-creator-1.2.3.tar.gz",
    ]:
        assert origin_of(url).location == url


def test_a_file_that_is_only_an_lfs_pointer_is_named(hood):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n"
    source = hood.skill("s", {"assets/font.ttf": pointer, "assets/real.txt": "x" * 200})
    with Registry() as registry:
        (note,) = registry.plan_install(source).notes
    assert note == "s: Git LFS content was not fetched for assets/font.ttf"
