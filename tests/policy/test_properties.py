from hypothesis import given, settings, strategies as st

from fumehood.policy import Action, Chain, Policy, ReadAccess, Subject, Verdict
from support import examples
from support.rules import CONTEXT, file_of

PATHS = ["a", "d/a", "d/e/b.md", ".env", "d/.env", ".git/config"]
GLOBS = ["**", "*", "d/**", "d", "d/*", "**/*.md", ".env", "a", ".git/config"]
PATTERNS = {
    "read": (GLOBS, PATHS),
    "write": (GLOBS, PATHS),
    "delete": (GLOBS, PATHS),
    "run": (["*", "git", "git push", "ls *"], ["git push", "ls; git log", "$X", "sh -c ls"]),
    "net": (
        ["*", "*.example", "POST a.example/**", "10.0.0.1"],
        ["a.example", "POST a.example/x", "10.0.0.1"],
    ),
    "spawn": (["*", "x"], ["x", "y"]),
}
NAMES = ["skill:a", "skill:b", "plugin:p"]


def cases_of(action):
    def rules(effects):
        return st.builds(
            lambda who, depth, effect, act, texts: {
                "who": who,
                "depth": depth,
                effect: {act: texts},
            },
            st.sampled_from(["*", "agent", "skill:*", *NAMES]),
            st.sampled_from([">=0", ">=1", "<1"]),
            st.sampled_from(effects),
            st.sampled_from(["write", "delete"] if action == "delete" else [action]),
            st.lists(st.sampled_from(PATTERNS[action][0]), max_size=2),
        )

    effects = ["allow", "deny", "only"] + ["ask"] * (action != "read")
    subjects = st.builds(Subject, st.sampled_from(NAMES), chosen=st.booleans())
    chains = st.builds(Chain, st.lists(subjects, max_size=2).map(tuple), st.integers(0, 2))
    return st.tuples(st.lists(rules(effects), max_size=6), rules(["deny"]), chains, st.just(action))


CASES = st.one_of(*map(cases_of, sorted(PATTERNS)))


def verdicts(rules, chain, action):
    policy = Policy([file_of(*rules)], CONTEXT)
    return [policy.decide(chain, Action(action), target).verdict for target in PATTERNS[action][1]]


def never_looser(old, new):
    return all(after >= before for before, after in zip(old, new, strict=True))


@settings(max_examples=examples(300))
@given(CASES)
def test_adding_a_deny_never_loosens(case):
    rules, deny, chain, action = case
    assert never_looser(verdicts(rules, chain, action), verdicts([*rules, deny], chain, action))


@settings(max_examples=examples(300))
@given(CASES, st.sampled_from(NAMES))
def test_adding_a_subject_never_loosens(case, name):
    rules, _, chain, action = case
    # The first subject that the person chooses sets the agent's defaults aside, by design.
    chosen = any(subject.chosen for subject in chain.others)
    longer = Chain((*chain.others, Subject(name, chosen=chosen)), chain.depth)
    assert never_looser(verdicts(rules, chain, action), verdicts(rules, longer, action))


@given(CASES, st.randoms())
def test_the_order_of_rules_never_matters(case, random):
    rules, _, chain, action = case
    assert verdicts(rules, chain, action) == verdicts(
        random.sample(rules, len(rules)), chain, action
    )


@settings(max_examples=examples(300))
@given(cases_of("read"))
def test_what_is_hidden_is_exactly_what_is_denied(case):
    rules, _, chain, _ = case
    access = ReadAccess(Policy([file_of(*rules)], CONTEXT), chain)

    def hidden(path):
        parts = path.split("/")
        folders = ["/".join(["/ws", *parts[:n]]) for n in range(1, len(parts))]
        in_hidden = any(access.hides(folder, is_folder=True) for folder in folders)
        return in_hidden or access.hides(f"/ws/{path}", is_folder=False)

    assert [hidden(p) for p in PATHS] == [v is Verdict.DENY for v in verdicts(rules, chain, "read")]
