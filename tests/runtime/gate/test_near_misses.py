"""A restricting path that matches nothing, beside files that it nearly matches."""

import shutil

from fumehood import explain, lint_policy

SECRET = "customer-data"
FILE = "data/customers/eu/a.csv"


def denying(hood, *patterns, action="read"):
    return hood.policy({"who": "*", "deny": {action: patterns}}, name="ws/.fumehood/policy.yaml")


def test_it_holds_as_it_was_meant(backend):
    hood = backend
    hood.write({FILE: SECRET, "notes.txt": "open"})
    conversation = hood.conversation()
    assert conversation.call(f"cat {FILE}").stdout == SECRET.encode()
    for pattern in ("/data/customers/**", "*.csv", "Data/**"):
        denying(hood, pattern)
        result = conversation.call(f"cat {FILE} notes.txt")
        assert (result.stdout, "policy.yaml:" in result.summary()) == (b"open", True), pattern


def test_each_kind_of_near_miss_from_the_top_from_inside_and_from_above(hood):
    hood.write({FILE: SECRET, "notes.txt": "open"})
    above = hood.base / "outer"
    for pattern in (
        *(
            "/data/customers",
            "/data/customers/",
            "a.csv",
            "customers",
            "customers/",
            "customers/**",
        ),
        *("data/*", "data/*.csv", "dat*", "**/cust*", "ws/data/**", "data, other", "*.CSV"),
    ):
        denying(hood, pattern)
        assert explain("agent", "read", FILE).verdict == 2, pattern
        assert explain("agent", "read", "notes.txt").verdict == 0, pattern
        inside = hood.ws / "data/customers/eu"
        assert explain("agent", "read", "a.csv", workspace=inside).verdict == 2, pattern
        shutil.copytree(hood.ws, above / "ws", dirs_exist_ok=True)
        assert explain("agent", "read", f"ws/{FILE}", workspace=above).verdict == 2, pattern
    denying(hood, "*.csv")
    assert "taken as `**/*.csv`" in lint_policy()[0].sentence
    assert hood.call("touch top.csv").outcome == "refused"  # It would uncover the others.


def test_changes_are_held_to_it_too(hood):
    hood.write({"app/yarn.lock": ""})
    denying(hood, "/deploy/**", "*.lock", action="write")
    for command in ("mkdir deploy; touch deploy/a", "echo x > app/yarn.lock"):
        assert hood.call(command).outcome == "refused"
    hood.ok("mkdir app/deploy; touch app/deploy/a")


def test_a_pattern_that_is_right_keeps_its_meaning_in_silence(hood):
    hood.write({FILE: "open", "node_modules/a/logs/b": "open", "customers/b": SECRET})
    denying(hood, "./*.csv", "logs/**", "customers/**", "**/*.xlsx", "/data2/**", "later/**")
    result = hood.call(f"cat {FILE} node_modules/a/logs/b")
    assert (result.stdout, result.summary(), lint_policy()) == (b"openopen", "", [])


def test_one_that_matches_only_a_part_is_named_by_every_call(hood):
    hood.write({FILE: "open", "top.csv": SECRET})
    denying(hood, "*.csv")
    assert explain("agent", "read", FILE).verdict == 0
    assert f"`*.csv` does not hide {FILE}; `**/*.csv` would" in hood.call("true").summary()


def test_each_call_names_a_pattern_that_is_one_letter_off(hood):
    hood.write({"data/customers/a.csv": "rows", "backup1/a": "", "test/a": ""})
    for name in ("customer", "custmers", "cusotmers", "kustomers"):
        policy = hood.policy({"who": "*", "deny": {"read": [f"data/{name}/**"]}})
        (note,) = hood.call("true", policy=policy).notes
        assert f"`data/{name}/**` does not hide data/customers; `data/customers/**` would" in note
    meant = ["backup2/**", "text/**", "./data/customer/**", "data/costumes/**"]
    assert hood.call("true", policy=hood.policy({"who": "*", "deny": {"read": meant}})).notes == ()
