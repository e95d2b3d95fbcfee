import json
import os
import random
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import Secrets
from fumehood.credentials import Credential, CredentialError
from fumehood.credentials.credential import aws_key
from fumehood.credentials.placeholders import key_id_for
from fumehood.credentials.schemes import aws_replies
from fumehood.credentials.schemes.aws_chunks import MAX_CHUNK, ChunkSigner
from fumehood.credentials.schemes.sigv4 import SignedRequest
from support import snapshot, write
from support.aws import KEY, ROLE, SESSION, Aws, signature
from support.network import CANARY, Handler

SIGN = '--aws-sigv4 aws:amz:eu-west-1:execute-api -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY"'
BOTO = r"""
import hashlib, io, json, os, random, sys, boto3, requests
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
tls, plain = sys.argv[1:]
config = Config(signature_version="s3v4", retries={"total_max_attempts": 1})
s3, local = (boto3.client("s3", endpoint_url=url, config=config) for url in (tls, plain))
data, seen = random.Random(1).randbytes(3_000_000), {"region": s3.meta.region_name}
s3.upload_fileobj(io.BytesIO(data), "b", "streamed")
local.put_object(Bucket="b", Key="hashed", Body=data[:100_000], Metadata={"a": "two  spaces"})
for key in ("/a//b/../ü +%2e\\c", "page.br"):
    s3.put_object(Bucket="b", Key=key, Body=b"odd")
    assert s3.get_object(Bucket="b", Key=key)["Body"].read() == b"odd"
assert s3.get_object(Bucket="b", Key="streamed", Range="bytes=5-9")["Body"].read() == data[5:10]

def presigned(key, client=s3):
    return client.generate_presigned_url("get_object", {"Bucket": "b", "Key": key})
assert requests.get(presigned("streamed")).content == data
moved = requests.get(presigned("moved"), allow_redirects=False)
seen["moved"] = moved.headers["Location"] + moved.text
seen["tampered"] = requests.get(presigned("hashed").replace("hashed", "streamed")).text
old = boto3.client("s3", endpoint_url=tls, config=Config(signature_version="s3"))
seen["old"] = requests.get(presigned("hashed", old)).text
print(presigned("hashed"))

def invoke(**key):
    client = boto3.client("lambda", endpoint_url=tls, **key)
    return json.load(client.invoke(FunctionName="a:b", Qualifier="$1", Payload=data)["Payload"])
seen["invoked"] = invoke()
sts = boto3.client("sts", endpoint_url=tls)
role = sts.assume_role(RoleArn="arn:aws:iam::1:role/a", RoleSessionName="me")["Credentials"]
seen["role"] = [role[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")]
names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
seen["as role"] = invoke(**dict(zip(names, seen["role"])))

# Signed chunks, as Java's and MinIO's clients send them. Only the server can tell good from bad.
parts = [data[:70_000], data[70_000:80_000], b""]
body = b"".join(b"%x;chunk-signature=%s\r\n%s\r\n" % (len(p), b"0" * 64, p) for p in parts)
request = AWSRequest("PUT", f"{tls}/b/chunks", {"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"})
SigV4Auth(boto3.Session().get_credentials(), "s3", "eu-west-1").add_auth(request)
requests.put(request.url, body, headers=dict(request.headers)).raise_for_status()
json.dump(seen | {"environment": dict(os.environ)}, open("seen", "w"))
"""


def exported(key, expiration="2099-01-01T00:00:00+00:00"):
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")
    return json.dumps({"Version": 1, **dict(zip(names, (*key, expiration), strict=True))}, indent=2)


def leaks(text):
    return [part for key in (KEY, SESSION, ROLE) for part in key[1:] if part and part[:24] in str(text)]  # fmt: skip


@pytest.fixture
def aws(net, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    net.tls, net.plain = net.server(tls=True, handler=Aws), net.server(handler=Aws)
    net.tls.objects = net.plain.objects = {}
    return net


def test_boto3_with_a_session_from_a_command(aws, hood, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    write(hood.home, {"key": exported(SESSION), ".aws/config": "[default]\nregion = eu-west-1\n"})
    hood.write({"use.py": BOTO})
    aws.secret("AWS", None, aws=True, from_command="cat ~/key")
    conversation = aws.conversation()
    result = conversation.call(
        f"AWS_EC2_METADATA_DISABLED=true python use.py {aws.tls.url} {aws.plain.url}", timeout=200
    )
    assert (result.status, result.secrets) == (0, ("AWS",)), result.stderr.decode()
    data, seen = random.Random(1).randbytes(3_000_000), json.loads(hood.read("seen"))
    assert aws.tls.objects == {
        "/b/streamed": data,
        "/b/hashed": data[:100_000],
        "/b//a//b/../ü +%2e\\c": b"odd",
        "/b/page.br": b"odd",
        "/b/chunks": data[:80_000],
    }
    assert aws.tls.requests[0]["payload"] == "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
    assert (seen["invoked"], seen["as role"], seen["region"]) == (
        {"key": "2", "size": len(data)},
        {"key": "3", "size": len(data)},
        "eu-west-1",
    )
    assert "X-Amz-Signature=" + "*" * 64 in seen["moved"]
    assert not [each for each in aws.tls.requests if each["signature"] in str(seen)]
    assert ("does not match" in seen["tampered"], "s3v4" in seen["old"]) == (True, True)
    assert "works only in that call" in result.summary()

    as_role = (
        f"curl -s {SIGN.split(' -u')[0]} -u {seen['role'][0]}:{seen['role'][1]} {aws.tls.url}/x"
    )
    assert json.loads(conversation.call(as_role).stdout) == {"key": "3", "size": 0}
    assert b"of an earlier call or conversation" in aws.call(as_role).stdout
    hood.close()
    assert leaks([seen, result, snapshot(hood.state)]) == []


def test_a_stored_key_signs_only_when_allowed_and_only_for_its_hosts(aws, hood, backend):
    done = hood.cli(
        "secret", "set", "AWS", "--aws", "--host", aws.tls.place, input=":".join(KEY[:2])
    )
    assert done.returncode == 0, done.stderr
    result = aws.call(
        f"curl -s {SIGN} -d abc {aws.tls.url}/x; curl -s {SIGN} {aws.plain.url}/x;"
        f"head -c 70000 /dev/zero | curl -s {SIGN} -H 'Transfer-Encoding: chunked' --data-binary @- {aws.tls.url}/x"
    )
    assert result.stdout == (
        b'{"key": "1", "size": 3}<Error><Code>InvalidAccessKeyId</Code></Error>'
        b'{"key": "1", "size": 70000}'
    )
    asking = hood.policy({"who": "*", "allow": {"net": [aws.tls.place]}})
    result = aws.call(f"curl -s {SIGN} {aws.tls.url}/x", policy=asking)
    assert ([d.action for d in result.denials], len(aws.tls.requests)) == (["secret"], 2)
    hood.write({"copy": KEY[1]})
    assert hood.ok("cat copy") == "[fumehood:redacted:AWS]"


def test_the_command_runs_again_for_an_expired_or_rejected_key(aws, hood):
    keys = [exported(KEY, "2020-01-01T00:00:00Z"), exported(("GONE", *KEY[1:])), exported(SESSION)]
    write(hood.home, {f"keys/{n}": text for n, text in enumerate(keys)})
    line = 'cd ~/keys; next=$(ls | head -1); cat "$next"; rm "$next"'
    aws.secret("AWS", None, aws=True, from_command=line)
    said = aws.ok(f"for n in 1 2 3; do curl -s {SIGN} -d abc {aws.tls.url}/x; done")
    assert said == "".join(f'{{"key": "{key}", "size": 3}}' for key in "122")


def test_an_error_that_quotes_the_request_gives_nothing_away(aws):
    """It is reversed inside, since output is redacted too."""
    aws.secret("AWS", ":".join(SESSION), aws=True)
    sign = SIGN.replace("execute-api", "s3") + " -H 'X-Amz-Content-SHA256: UNSIGNED-PAYLOAD'"
    said = aws.ok(f"curl -s --compressed {sign} {aws.tls.url}/b/quoted | rev")[::-1]
    parts = (SESSION[2], aws.tls.requests[0]["signature"], "/b/quoted")
    forms = [form for part in parts for form in (part, part.encode().hex(" "))]
    assert [form in said for form in forms] == [False] * 4 + [True] * 2


def test_several_keys_are_profiles(aws):
    for name, key in (("AWS", KEY), ("PROD", SESSION)):
        aws.secret(name, ":".join(filter(None, key)), aws=True)
    variable, *lines = aws.ok(
        "echo ${AWS_ACCESS_KEY_ID:-none} $PROD; cat ~/.aws/credentials"
    ).splitlines()
    text = variable.removeprefix("none ")
    assert lines[::3] == ["[AWS]", "[default]", "[PROD]"]
    assert lines[-2:] == [f"aws_access_key_id={key_id_for(text)}", f"aws_secret_access_key={text}"]
    with Secrets() as secrets:
        assert [each.aws for each in secrets.stored()] == [True, True]


@pytest.mark.parametrize(
    "text",
    [
        "AKIA1:se/cr+et:to=ken\n",
        "export AWS_ACCESS_KEY_ID=AKIA1\nexport AWS_SECRET_ACCESS_KEY='se/cr+et'\nexport AWS_SESSION_TOKEN=to=ken",
        "[default]\r\naws_access_key_id = AKIA1\r\naws_secret_access_key = se/cr+et\r\naws_session_token = to=ken\r\n",
        '{"Credentials": {"AccessKeyId": "AKIA1", "SecretAccessKey": "se/cr+et", "SessionToken": "to=ken"}}',
    ],
)  # fmt: skip
def test_the_forms_of_a_key(text):
    assert aws_key(text) == Credential("se/cr+et", "AKIA1", "to=ken")


@pytest.mark.parametrize(
    "text",
    ["just/the/secret", "{}", "{", "A,B:secret", "[a]\naws_access_key_id=AK1\naws_secret_access_key=secret\n[b]\naws_access_key_id=AK2"],
)  # fmt: skip
def test_what_is_not_one_key_is_refused(text):
    with pytest.raises(CredentialError, match=r"AWS key must be|JSON|several"):
        aws_key(text)


def test_keys_in_json_are_replaced_and_those_in_cbor_refused():
    found = []
    body = b'{"a": [{"accessKeyId": "AKIA1", "secretKey": "se\\/cret", "sessionToken": "token", "n": 1}]}'
    [new] = json.loads(aws_replies.without_keys(body, lambda key: found.append(key) or "p"))["a"]
    assert (found, new["accessKeyId"], new["secretKey"], new["n"]) == (
        [Credential("se/cret", "AKIA1", "token")],
        key_id_for("p"),
        "p",
        1,
    )
    for plain in (b"<AccessKeyId>A</AccessKeyId>" * 2, b'{"Value":  "{\\"SecretAccessKey\\": 1}"}'):
        assert aws_replies.without_keys(plain, found.append) == plain
    with pytest.raises(CredentialError, match="cannot be replaced"):
        aws_replies.without_keys(b"\xa1\x6fSecretAccessKey\x64abcd", found.append)
    assert aws_replies.may_issue("s3express", b"/?sessio%6e")
    assert not aws_replies.may_issue("s3", b"/b/session")


def example_signer(seed):
    """With the key, date and region of the examples in S3's API reference."""
    scope = "20130524/us-east-1/s3/aws4_request"
    secret = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"
    return ChunkSigner(
        lambda text: signature(secret, scope, text), f"20130524T000000Z\n{scope}", seed
    )


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.integers(0, 67_000)))
def test_chunks_and_trailer_get_the_signatures_of_the_example_however_they_arrive(cuts):
    head = b";chunk-signature=" + b"0" * 64 + b"\r\n"
    body = b"10000%s%s\r\n400%s%s\r\n0%s" % (head, b"a" * 65536, head, b"a" * 1024, head)
    body += b"x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:%s\r\n\r\n" % (b"0" * 64)
    signer = example_signer("106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e")
    ends = [0, *sorted(cuts), len(body)]
    signed = b"".join(signer.feed(body[a:b]) for a, b in pairwise(ends))
    assert re.findall(rb"signature.(.{8})", signed) == [b"b474d886", b"1c1344b1", b"2ca2aba2", b"d81f82fc"]  # fmt: skip
    assert re.sub(rb"(?<=signature.).{64}", b"0" * 64, signed) == body


@pytest.mark.parametrize(
    "body",
    [b"x" * 2000, b"-1;S\r\n", b"3\r\nabc\r\n", b"3;S\r\nabcde", b"%x;S\r\n" % (MAX_CHUNK + 1), b"0;S\r\n" + b"a:b\r\n" * 17],
)  # fmt: skip
def test_a_malformed_or_oversized_chunk_is_refused(body):
    with pytest.raises(CredentialError):
        example_signer("").feed(body.replace(b"S", b"chunk-signature=" + b"0" * 64))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.binary(max_size=20) | st.text("/%=&?#[.,; aü").map(str.encode), st.integers(0, 130))
def test_nothing_is_signed_that_the_placeholder_did_not_sign(noise, at):
    field = b"AWS4-HMAC-SHA256 Credential=ID/20300101/r/s3/aws4_request, SignedHeaders=host, Signature=0"
    headers = [(b"Host", b"a"), (b"X-Amz-Date", b"20300101T000000Z")]
    headers.append((b"Authorization", field[:at] + noise + field[at:]))
    with pytest.raises(CredentialError):
        SignedRequest("GET", b"/" + noise, headers).signed("placeholder", Credential(*KEY[1::-1]))


class Guessing(Handler):
    """Each chunk ends with the start of a value. What the proxy holds back goes into the next."""

    def do_GET(self):
        values = (CANARY, SESSION[1], SESSION[2], "of-another-host")
        self.chunks(piece for value in values for piece in (f"<{value[:9]}".encode(), b">"))


def test_what_is_held_back_tells_a_host_nothing_of_a_value_that_it_was_not_sent(aws):
    """Or the two could find that value out, one character at a time."""
    server, other = aws.server(tls=True, handler=Guessing), aws.server()
    aws.secret("AWS", ":".join(SESSION), aws=True, hosts=[server.place])
    aws.secret("CLIENT", hosts=[other.place, server.place], form=["client_secret"])
    aws.secret("OTHER", "of-another-host", hosts=[other.place])
    script = f"""curl -s -o /dev/null -H "x-api-key: $OTHER" {other.url}
    curl -s -o /dev/null -d client_secret=$CLIENT {other.url}
    curl -s --raw --http1.1 {SIGN} {server.url}; curl -s --raw --http1.1 {server.url}"""
    said = aws.ok(script, policy=aws.allowing(server.place, other.place))
    passed = [CANARY[:9], SESSION[1][:9], "", "of-anothe"]
    assert re.findall(r"<(.*)\r", said) == passed * 2
