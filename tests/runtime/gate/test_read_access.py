"""What a call sees beyond the workspace: in a chain of skills, and through links."""

import pytest

from fumehood.policy import Policy, ReadAccess
from support import write
from support.rules import CONTEXT, chain_of, file_of
from support.skills import install, manifest
from support.team import team_folder


def reading(*paths, effect="allow", who="*"):
    return {"who": who, effect: {"read": list(map(str, paths))}}


def seen(hood, rules, *paths, **options):
    command = f"cat {' '.join(map(str, paths))}"
    return hood.call(command, policy=hood.policy(*rules), **options).stdout.decode()


@pytest.fixture
def data(hood):
    write(hood.base / "data", {"secret/f": "S", "open/f": "O"})
    (hood.base / "pub").mkdir()
    return hood.base / "data"


def test_requiring_a_skill_does_not_show_what_only_that_one_may_read(hood, data):
    files = {"big/SKILL.md": manifest("big"), "s/SKILL.md": manifest("s", requires_skills="big")}
    write(hood.base / "both", files)
    install(hood.base / "both")
    big, paths = reading(data, who="skill:big"), (data / "secret/f", data / "open/f")
    assert seen(hood, [big], *paths, skill="big") == "SO"
    assert seen(hood, [big], *paths, skill="s") == ""
    policy = hood.policy(big, reading(data / "open", who="skill:s"))
    assert hood.ok(f"ls {data}; cat {data}/*/f", skill="s", policy=policy) == "open\nO"


@pytest.mark.parametrize("restricted", [False, True])
def test_a_folder_is_hidden_unless_every_subject_may_read_in_it(restricted):
    rules = [reading("/data/**", who="skill:big"), *[reading("x", effect="deny")] * restricted]
    policy = Policy([file_of(*rules)], CONTEXT)
    for names, hidden in ((["skill:big"], False), (["skill:s", "skill:big"], True)):
        sight = ReadAccess(policy, chain_of(*names))
        assert [sight.hides("/data/a", is_folder=kind) for kind in (False, True)] == [hidden] * 2


@pytest.mark.as_root
@pytest.mark.parametrize("allowed", ["x/f", "x"])
@pytest.mark.parametrize(
    ("effect", "pattern"),
    [("deny", "{}/data/secret"), ("deny", "**/secret/**"), ("only", "{}/pub")],
)
def test_a_link_lifts_no_bound_of_the_teams(hood, monkeypatch, data, allowed, effect, pattern):
    (hood.base / "pub/x").symlink_to(data / "secret")
    rules = [reading(hood.base / "pub" / allowed)]
    assert seen(hood, rules, data / "secret/f") == "S"
    team_folder(hood, monkeypatch, reading(pattern.format(hood.base), effect=effect))
    assert seen(hood, rules, data / "secret/f", hood.base / "pub/x/f") == ""


@pytest.mark.as_root
def test_the_teams_list_follows_a_link_that_root_alone_can_change(hood, monkeypatch, data):
    (link := hood.base / "pub/x").symlink_to(data / "open")
    team_folder(hood, monkeypatch, reading(link, effect="only"))
    assert seen(hood, [], link / "f") == "O"
    link.parent.chmod(0o777)
    assert seen(hood, [], link / "f", data / "open/f") == ""


def test_a_link_is_followed_where_it_is_spelt_out_and_never_to_a_key(hood, data):
    pub = hood.base / "pub"
    write(data, {"id_rsa": "K", ".netrc": "N"})
    for name, target in {"x": "open", "notes": "id_rsa", ".netrc": ".netrc"}.items():
        (pub / name).symlink_to(data / target)
    assert seen(hood, [reading(f"{pub}/*/**")], data / "open/f") == ""
    assert seen(hood, [reading(f"{pub}/x/*")], data / "open/f") == "O"
    rules = [reading(pub / "notes", pub / ".netrc")]
    assert seen(hood, rules, data / "id_rsa", data / ".netrc") == "N"


def test_a_deny_holds_for_the_real_names_below_a_linked_folder(hood, data):
    (link := hood.base / "pub/x").symlink_to(data)
    rules, paths = [reading(link)], (data / "secret/f", data / "open/f")
    assert seen(hood, rules, *paths) == "SO"
    assert seen(hood, [*rules, reading("**/data/secret/**", effect="deny")], *paths) == "O"
