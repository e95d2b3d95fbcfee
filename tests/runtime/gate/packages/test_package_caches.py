"""Who reads the host's download caches, and where what a call adds to one goes."""

import pytest

from support import snapshot, write
from support.index import PASSWORD


@pytest.fixture
def maven(hood):
    write(hood.home / ".m2/repository", {"acme/a/1/a.jar": "host\n", "acme/b/1/b.jar": "b\n"})
    return hood.home / ".m2/repository"


def test_a_calls_writes_reach_only_its_own_chain(backend, maven):
    hood, before, skill = backend, snapshot(maven), backend.skill()
    policy = hood.policy({"who": "*", "allow": {"read": ["~/.m2/repository/**"]}})
    change = "echo poison > acme/a/1/a.jar; rm -r acme/b; mkdir new; echo new > new/n; ln -s /etc l"
    hood.ok(f"cd {maven}; {change}", skill=skill, policy=policy)
    show = f"cd {maven}; cat acme/*/1/*.jar new/n; true"
    assert hood.ok(show, skill=skill, policy=policy) == "poison\nb\nnew\n"
    assert hood.ok(show) == "host\nb\n"
    assert snapshot(maven) == before


def test_a_rule_gives_or_takes_a_cache(hood, maven):
    show = f"cat {maven}/acme/a/1/a.jar; true"
    assert hood.ok(show, skill=hood.skill()) == ""
    for denied, shown in (
        ("~/.m2/**", ""),
        ("~/.m2/repository/acme/a/**", ""),
        ("docs/**", "host\n"),
    ):
        assert (
            hood.ok(show, policy=hood.policy({"who": "agent", "deny": {"read": [denied]}})) == shown
        )
    assert (
        hood.ok(show, policy=hood.policy({"who": "agent", "only": {"read": ["src/**"]}}))
        == "host\n"
    )


def test_what_the_host_installs_later_wins(hood, maven):
    conversation, folder = hood.conversation(), maven / "acme/a"
    conversation.call(f"cd {folder}; echo call > 1/a.jar; touch maven-metadata-local.xml")
    assert conversation.call(f"cat {folder}/1/a.jar").stdout == b"call\n"
    write(folder, {"1/a.jar": "later\n", "maven-metadata-local.xml": ""})
    assert conversation.call(f"cat {folder}/1/a.jar").stdout == b"later\n"


def test_logins_in_caches_are_covered(backend):
    hood, url = backend, f"https://me:{PASSWORD}@api.test/r"
    files = {
        ".cargo/git/db/r-1/config": f'[remote "origin"]\nurl = {url}\n',
        ".cargo/git/checkouts/r-1/abc/.git/logs/HEAD": f"clone: from {url}\n",
        ".npm/_cacache/index-v5/aa/bb/cc": f'{{"authorization":"Bearer {PASSWORD}"}}',
        ".npm/_logs/debug.log": PASSWORD,
        "go/pkg/mod/cache/vcs/1/config": f"url = {url}\n",
        ".m2/repository/a/a.pom.lastUpdated": url.replace(":", "\\:"),
    }
    write(hood.home, files | {".npm/_cacache/index-v5/aa/bb/dd": "clean\n"})
    show = f"cd {hood.home}; cat .npm/_cacache/index-v5/aa/bb/* {' '.join(files)}; true"
    shown = 'clean\n[remote "origin"]\nurl = https://api.test/r\nurl = https://api.test/r\n'
    assert hood.ok(show) == shown
    write(hood.home, {".npm/_cacache/index-v5/aa/bb/ee": url, ".npm/_cacache/tmp/x": ""})
    assert hood.ok(show) == shown


def test_what_is_written_to_a_cache_counts_as_disk(backend, maven):
    policy = backend.policy({"who": "agent", "limits": {"disk": "1MiB"}})
    result = backend.call(f"head -c 9000000 /dev/zero > {maven}/large", policy=policy)
    assert "disk" in result.summary()
    assert "large" not in backend.ok(f"ls {maven}")
