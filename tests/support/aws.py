"""A server that verifies Signature Version 4 by AWS's description, with none of botocore's code."""

import base64
import hashlib
import hmac
import json
import re
import zlib
from urllib.parse import parse_qsl, quote, unquote

from .network import Handler

KEY = ("AKIAREALREALREAL0001", "rea1/SecretKey+0f4Test9x8Y7w6V5u4T3s2R1q0", "")
SESSION = (
    "ASIAREALREALREAL0002",
    "sess1on/SecretKey+a1B2c3D4e5F6g7H8i9J0k1L",
    "Fw0G/session+token==" * 9,
)
ROLE = (
    "ASIAREALREALREAL0003",
    "r0le/SecretKey+z9Y8x7W6v5U4t3S2r1Q0p9O8n7",
    "IQoJ/role+token==" * 9,
)
KEYS = {key[0]: key for key in (KEY, SESSION, ROLE)}


def sha(data):
    return hashlib.sha256(data).hexdigest()


def signature(secret, scope, *lines):
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), "\n".join(lines)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class RejectedError(Exception):
    pass


class Aws(Handler):
    """S3 with paths, STS, and a JSON service. `server.objects` is what was stored."""

    def verified(self, body):
        """Returns the key's id, the service, and the body without its chunks' framing."""
        path, _, query = self.path.partition("?")
        pairs = parse_qsl(query, keep_blank_values=True)
        fields = {k.removeprefix("X-Amz-"): v for k, v in pairs}
        fields |= {k.title().removeprefix("X-Amz-"): v for k, v in self.headers.items()}
        fields |= re.findall(r"(\w+)=([^,]*)", self.headers.get("Authorization", ""))
        key_id, scope = fields["Credential"].split("/", 1)
        if key_id not in KEYS:
            raise RejectedError("InvalidAccessKeyId")
        (_, secret, token), service = KEYS[key_id], scope.split("/")[2]
        names, time = fields["SignedHeaders"].split(";"), fields["Date"]
        if fields.get("Security-Token", "") != token:
            raise RejectedError("InvalidToken")
        if any(n.lower().startswith("x-amz-") and n.lower() not in names for n in self.headers):
            raise RejectedError("AccessDenied")
        unstated = "UNSIGNED-PAYLOAD" if service == "s3" else sha(body)
        payload = self.headers.get("X-Amz-Content-SHA256", unstated)
        encoded = (
            (quote(k, safe=""), quote(v, safe="")) for k, v in pairs if k != "X-Amz-Signature"
        )
        canonical = [
            self.command,
            quote(unquote(path) if service == "s3" else path),
            "&".join(map("=".join, sorted(encoded))),
            *(f"{name}:{' '.join(self.headers.get(name, '').split())}" for name in names),
            "",
            ";".join(names),
            payload,
        ]  # fmt: skip

        def sign(kind, *lines):
            return signature(secret, scope, f"AWS4-HMAC-SHA256{kind}", time, scope, *lines)

        seed = sign("", sha("\n".join(canonical).encode()))
        if seed != fields["Signature"] or (len(payload) == 64 and payload != sha(body)):
            raise RejectedError("SignatureDoesNotMatch")
        if payload.startswith("STREAMING"):
            body = self.unchunked(body, None if "UNSIGNED" in payload else sign, seed)
        self.server.requests.append({"key": key_id, "payload": payload, "signature": seed})
        return key_id, service, body

    def unchunked(self, rest, sign, previous):
        data, size = b"", None
        while size != 0:
            line, rest = rest.split(b"\r\n", 1)
            size, _, said = line.decode().partition(";chunk-signature=")
            size = int(size, 16)
            if sign and said != (
                previous := sign("-PAYLOAD", previous, sha(b""), sha(rest[:size]))
            ):
                raise RejectedError("SignatureDoesNotMatch")
            data, rest = data + rest[:size], rest[size + 2 if size else 0 :]
        checksum = b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(data).to_bytes(4))
        if "X-Amz-Trailer" in self.headers and not rest.startswith(checksum):
            raise RejectedError("BadDigest")
        return data

    def do_GET(self):
        body, path = self.body(), unquote(self.path.partition("?")[0])
        try:
            key_id, service, body = self.verified(body)
        except RejectedError as error:
            self.answer(f"<Error><Code>{error}</Code></Error>".encode(), 403)
            return
        if service == "sts":
            tags = ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")
            parts = zip(tags, (*ROLE, "2099-01-01T00:00:00Z"), strict=True)
            made = "".join(f"<{tag}>{text}</{tag}>" for tag, text in parts)
            reply = f"<R><AssumeRoleResult><Credentials>{made}</Credentials></AssumeRoleResult></R>"
            self.answer(zlib.compress(reply.encode()), Content_Encoding="deflate")
        elif service != "s3":
            self.answer(json.dumps({"key": key_id[-1], "size": len(body)}).encode())
        elif self.command == "PUT":
            self.server.objects[path] = body
            self.answer(b"")
        elif path.endswith("/moved"):
            self.answer(f"{self.path} {self.headers}".encode(), 307, Location=self.path)
        elif path.endswith("/quoted"):  # S3's errors have the request in hexadecimal too.
            text = f"{self.path} {self.headers}".encode()
            text += b"<Bytes>%s</Bytes>" % text.hex(" ").encode()
            self.answer(zlib.compress(text), 404, Content_Encoding="deflate")
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.answer(self.server.objects[path][int(span[1]) : int(span[2]) + 1], 206)
        else:
            coding = {"Content_Encoding": "br"} if path.endswith(".br") else {}
            self.answer(self.server.objects[path], **coding)

    do_POST = do_PUT = do_GET
