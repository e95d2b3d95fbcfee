"""What the audit log holds, and what is made of it: filters, spans and drafts."""

import hashlib
import json
import re
import tracemalloc
from datetime import UTC, datetime

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fumehood import Answer, FumehoodError, explain, learn_policy
from fumehood.runtime.state.audit import AuditLog
from support import write
from support.network import CANARY


def yes(*_):
    return Answer(allow=True)


def test_an_outcome_has_the_chain_the_rules_the_policy_and_what_was_done(hood, net):
    net.secret()
    policy, records = net.allowing(), hood.records()
    command = f'curl -sH "Authorization: Bearer $TOKEN" {net.plain.url}/ > a'
    result = net.call(command, skill=hood.skill(), policy=policy)
    records.allow(result.question, on_behalf_of="a reviewer")
    entries = {entry["event"]: entry for entry in records.audit(call=result.id)}
    assert list(entries) == ["call", "connect", "secret", "outcome", "answer", "settled"]
    outcome, answer = entries["outcome"], entries["answer"]
    assert [(v["verdict"], v["action"], v["rule"], v["targets"]) for v in outcome["verdicts"]] == [
        ("allow", "net", f"{policy}:4", [net.plain.place]),
        ("allow", "secret", f"{policy}:4", ["TOKEN"]),
        ("ask", "write", "default", ["a"]),
    ]
    assert outcome["policies"] == {str(policy): hashlib.sha256(policy.read_bytes()).hexdigest()}
    assert (outcome["chain"], outcome["secrets"]) == (["agent", "skill:helper"], ["TOKEN"])
    assert (answer["items"], answer["on_behalf_of"]) == ([["write", "a"]], "a reviewer")
    assert answer["by"] in records.question(result.question).answered_by
    assert CANARY not in (hood.state / "audit.jsonl").read_text()


@pytest.fixture
def calls(hood):
    """One that is allowed, one that is asked about, and one that is denied."""
    policy = hood.policy({"who": "*", "deny": {"write": ["c"]}})
    skills = {"a": None, "b": hood.skill(), "c": hood.skill("other")}
    return [hood.call(["touch", path], skill=s, policy=policy) for path, s in skills.items()]


def test_entries_are_chosen_by_subject_verdict_and_time(hood, calls):
    records, ids = hood.records(), [call.id for call in calls]

    def chosen(**filters):
        return [(ids.index(entry["call"]), entry["event"]) for entry in records.audit(**filters)]

    middle = list(records.audit())[2]["time"]
    assert [chosen(verdict=v) for v in ("allow", "ask", "deny")] == [
        [(n, "outcome")] for n in range(3)
    ]
    assert chosen(subject="agent") == chosen(until=middle) == [(0, "call"), (0, "outcome")]
    assert chosen(subject="Skill:*") == chosen(since=middle) == chosen(since="1h")[2:]
    assert chosen(since=datetime.now(UTC)) == chosen(until="2020-01-01") == []
    for wrong in ({"since": "1/2/2026"}, {"subject": "helper"}, {"verdict": "maybe"}):
        with pytest.raises(FumehoodError, match="is not"):
            chosen(**wrong)
    lines = hood.cli("audit", "--jsonl", "--subject", "skill:other").stdout.splitlines()
    assert lines == (hood.state / "audit.jsonl").read_text().splitlines()[4:]


def test_the_printed_log_says_what_an_entry_is_about(hood):
    hood.write({".env": "A=1"})
    hood.call("cat .env; touch c", policy=hood.policy({"who": "*", "deny": {"write": ["c"]}}))
    log = AuditLog(hood.state / "audit.jsonl")
    log.append("run", run="3f9c", state="running", workflow="nightly")
    log.append("skill remove", skills=["lint", "pdf"])
    *_, write_denied, read_denied, run, removal = hood.cli("audit").stdout.splitlines()
    assert re.fullmatch(r"    deny by \S+: write c", write_denied)
    assert read_denied == "    deny by built-in: read .env"
    assert run.endswith("  run  3f9c  nightly  running")
    assert removal.endswith("  skill remove  lint  pdf")


def test_calls_reach_a_collector_as_spans(hood, calls, net):
    records = hood.records()
    records.deny(calls[1].question, why="not \udcff now")
    assert records.export_audit(net.plain.url) == 5
    (request,) = net.plain.requests
    sent = ExportTraceServiceRequest.FromString(request["body"].encode("latin-1"))
    spans = sent.resource_spans[0].scope_spans[0].spans
    facts = [{a.key: a.value.string_value for a in span.attributes} for span in spans]
    assert request["path"] == "/v1/traces"
    assert [(f["fumehood.command"], f["fumehood.verdict"]) for f in facts[:3]] == [
        ("touch a", "allow"),
        ("touch b", "ask"),
        ("touch c", "deny"),
    ]
    held, answer = spans[1], spans[3]
    assert (answer.name, answer.trace_id, answer.parent_span_id) == (
        "fumehood answer",
        held.trace_id,
        held.span_id,
    )
    assert held.start_time_unix_nano < held.end_time_unix_nano
    with pytest.raises(FumehoodError, match="took 0 spans"):
        records.export_audit(f"{net.plain.url}/files/absent")


def test_a_cut_tail_and_a_rewritten_log_are_found_against_an_earlier_head(hood):
    records, log = hood.records(), AuditLog(hood.state / "audit.jsonl")
    for number in range(5):
        log.append("test", number=number)
    _, head = records.verify_audit()
    log.append("test")
    assert records.verify_audit(head=head.upper())[0] == 6
    lines = log.path.read_text().splitlines(keepends=True)
    for kept in (4, 0):
        log.path.write_text("".join(lines[:kept]))
        for _ in range(6 - kept):
            log.append("test")
        assert records.verify_audit()[0] == 6
        with pytest.raises(FumehoodError, match="its tail was cut"):
            records.verify_audit(head=head)
    write(hood.base, {"copy": "".join(lines)})
    assert records.verify_audit(head=head, file=hood.base / "copy")[0] == 6
    with pytest.raises(FumehoodError, match="no audit log"):
        records.verify_audit(file=hood.base / "absent")


def test_an_entry_of_another_shape_gets_a_sentence(hood):
    records = hood.records()
    AuditLog(hood.state / "audit.jsonl").append("call", chain=1)
    for read in (learn_policy, lambda: list(records.audit(subject="agent"))):
        with pytest.raises(FumehoodError, match="did not write"):
            read()
    assert hood.cli("audit").returncode == 78


def test_verifying_takes_no_more_memory_for_a_longer_log(tmp_path):
    log, peaks = AuditLog(tmp_path / "audit.jsonl"), []
    for more in (200, 3800):
        for number in range(more):
            log.append("test", number=number)
        tracemalloc.start()
        log.verify()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20_000  # The longer log has 800,000 bytes more.


def test_with_its_draft_a_skill_needs_no_question_and_gains_nothing_else(hood, net):
    net.secret()
    hood.repository({"old": "x", "notes.md": "y"})
    skill = hood.skill()
    command = (
        f'mkdir -p out empty; curl -sfH "Authorization: Bearer $TOKEN" {net.tls.url}/ > "out/a [1]?"'
        " && rm -f old && date +%N >> notes.md && git commit -qam more"
    )
    asking = hood.policy({"who": "*", "allow": {"net": [net.tls.place]}})
    assert net.call(command, skill=skill, policy=asking, ask=yes).exit_code == 0
    hood.records().undo()
    before = hood.records().grants(), sorted(hood.state.iterdir())
    write(hood.base, {"draft.yaml": hood.cli("policy", "learn", "helper").stdout})
    assert (hood.records().grants(), sorted(hood.state.iterdir())) == before
    assert str(explain(str(skill), "write", "notes.md").verdict) == "ask"

    (hood.base / "draft.yaml").rename(hood.state / "policy.yaml")
    result = net.call(command, skill=skill, policy=hood.policy())
    assert (result.exit_code, result.question, result.secrets) == (0, None, ("TOKEN",))
    never = "write out/b, write empty/a, write old, write notes.md/a, delete notes.md, write .git/config, net api.test:1, secret X"
    assert [r for r in never.split(", ") if not explain(str(skill), *r.split()).verdict] == []
    assert hood.call("ln -sf /opt/elsewhere notes.md", skill=skill).outcome == "held"
    assert hood.call("touch notes.md", skill=hood.skill(files={"new": ""})).outcome == "refused"


def test_a_draft_leaves_out_what_was_refused_and_what_another_content_did(hood):
    hood.call("touch impostor", skill=hood.skill())
    skill, records = hood.skill(files={"real": ""}), hood.records()
    hood.policy(
        {"who": "*", "deny": {"write": ["denied"]}, "ask": {"write": ["asked"]}},
        name="state/policy.yaml",
    )
    records.deny(hood.call("touch declined", skill=skill).question)
    hood.call("touch denied beside", skill=skill)
    hood.call(
        "touch good asked .envrc '*'; curl -s http://a.invalid/ 'http://*.invalid/'", skill=skill
    )
    draft = learn_policy(skill)
    assert re.findall(r"(?m)^ {8}- (.*)", draft) == ['"goo[d?]"', '"public:a.invalid:80"']
    assert draft.partition("# Left out:\n")[2].replace(str(hood.state), "").splitlines() == [
        '#   write "*": no pattern matches this alone',
        '#   write ".envrc": this needs a fresh yes each time',
        '#   write "asked": "/policy.yaml:4" asks about it all the same',
        '#   write "declined": the answer was no',
        '#   write "denied": it was denied',
    ]
    with pytest.raises(FumehoodError, match="no call by skill:helper"):
        learn_policy("helper", workspace=hood.home)


def test_a_name_that_led_to_a_private_address_is_not_drafted(hood, net):
    wide = hood.policy({"who": "*", "allow": {"net": ["*:*"]}})
    net.call(f"curl -s {net.tls.url}/", skill=hood.skill(), policy=wide)
    assert "rules: []" in learn_policy()
    assert f'#   net "{net.tls.place}": it was denied' in learn_policy()


def test_entries_without_verdicts_are_still_filtered_and_learnt_from(hood):
    hood.records().deny(hood.call("touch no", skill=hood.skill()).question)
    hood.call("touch yes; curl -s http://a.invalid/", skill=hood.skill())
    log = AuditLog(hood.state / "audit.jsonl")
    entries = [json.loads(line) for line in log.path.read_text().splitlines()]
    log.path.unlink()
    for entry in entries:  # As version 0.1.0 wrote them.
        newer = ["hash", "verdicts", "policies", "items"]
        if entry["event"] != "call":
            newer.append("chain")
        log.append(**{key: value for key, value in entry.items() if key not in newer})
    assert re.findall(r"(?m)^ {8}- (.*)", learn_policy()) == ['"ye[s?]"', '"public:a.invalid"']
    found = hood.records().audit(subject="skill:helper", verdict="deny")
    assert [entry["event"] for entry in found] == ["answer", "blocked", "outcome"]
