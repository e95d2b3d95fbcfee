"""Names of this machine, and names that may lead to public addresses only."""

import pytest

from fumehood.policy import Action, NetAccess, Policy, PolicyError
from fumehood.policy.review import compare, exact_pattern
from support.rules import CONTEXT, chain_of, file_of, verdict


def net(*patterns, effect="allow"):
    return file_of({"who": "*", effect: {"net": patterns}})


@pytest.mark.parametrize("denied", ["localhost", "*localhost", "127.*"])
def test_a_deny_of_either_name_of_this_machine_holds_for_both(denied):
    files = [net(denied, effect="deny"), net("localhost:8080", "10.0.0.1:8080")]
    hosts = ("localhost", "127.0.0.1", "10.0.0.1")
    found = [verdict(files, "agent", "net", f"{host}:8080") for host in hosts]
    assert found == ["deny", "deny", "allow"]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("target", ["db.example:5432", "GET db.example:5432/a"])
def test_a_drafted_name_leads_to_public_addresses_only(target, private):
    policy = Policy([net(exact_pattern(Action.NET, target, private=private))], CONTEXT)
    access = NetAccess(policy, chain_of("skill:s"))
    assert (str(access.decide("db.example", 5432, "GET", "/a").verdict), access.endpoints) == (
        "allow",
        {("db.example", 5432)},
    )
    addresses = ("93.184.216.34", "10.0.0.1", "127.0.0.1")
    passes = [access.address_denial("db.example", 5432, address) is None for address in addresses]
    assert passes == [True, private, private]


def test_dropping_public_is_a_loosening():
    narrow, wide = net("public:a.example"), net("a.example")
    assert [str(d.direction) for d in compare(narrow, wide)] == ["unknown"]
    assert [str(d.direction) for d in compare(wide, narrow)] == ["tighter"]


def test_where_public_has_no_meaning():
    assert verdict(net("public:80"), "agent", "net", "public:80") == "allow"
    for pattern, effect in (("public:a.example", "deny"), ("public:10.0.0.1", "allow")):
        with pytest.raises(PolicyError, match="`public:` is not for"):
            net(pattern, effect=effect)
