"""Replies of AWS that carry a new key, or reject the one that was used."""

import html
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from ..credential import Credential, aws_key_in, normal_key
from ..errors import CredentialError
from ..placeholders import key_id_for
from .documents import rewritten_json

ISSUERS = frozenset(
    [
        "account-access",
        "awsssoportal",
        "cloudextensions",
        "cloudwatch",
        "codepipeline",
        "cognito-identity",
        "datazone",
        "deadline",
        "eks-auth",
        "gamelift",
        "iam",
        "lakeformation",
        "lightsail",
        "signin",
        "ssm",
        "sts",
    ]
)
"""The signing names of the services, besides S3, whose replies have a key in botocore's models."""
_S3_ISSUES = re.compile(rb"[?&]session(?:[=&]|$)|/accessgrantsinstance/dataaccess")
_ELEMENT = re.compile(rb"<(AccessKeyId|SecretAccessKey|SessionToken)>([^<]*)</\1>")
_SECRET_KEYS = {"secretaccesskey", "secretkey"}
_REJECTION = re.compile(
    rb"ExpiredToken|InvalidToken|TokenRefreshRequired|InvalidClientTokenId|InvalidAccessKeyId"
    rb"|UnrecognizedClient|AuthFailure|RequestExpired|security token included in the request"
)
_SESSION = "fumehood-session-token"  # The proxy puts the real one in its place.


def may_issue(service: str, target: bytes) -> bool:
    is_s3 = service.startswith("s3") and _S3_ISSUES.search(unquote_to_bytes(target))
    return service in ISSUERS or bool(is_s3)


def is_rejection(body: bytes) -> bool:
    return bool(_REJECTION.search(body))


def without_keys(body: bytes, placeholder_for: Callable[[Credential], str]) -> bytes:
    def changes(fields: Mapping[str, Any]) -> dict[str, str]:
        normal = {normal_key(name): value for name, value in fields.items()}
        has_id = "accesskeyid" in normal or "accesskey" in normal
        if not (has_id and any(normal.get(name) for name in _SECRET_KEYS)):
            return {}
        text = placeholder_for(aws_key_in(normal))
        new = dict.fromkeys(_SECRET_KEYS, text)
        new |= dict.fromkeys(("accesskeyid", "accesskey"), key_id_for(text))
        new |= dict.fromkeys(("sessiontoken", "securitytoken"), _SESSION)
        return {n: new[normal_key(n)] for n, was in fields.items() if was and normal_key(n) in new}

    if (document := rewritten_json(body, changes)) is not None:
        return document
    elements = _ELEMENT.findall(body)
    fields = {name.decode(): html.unescape(text.decode("latin-1")) for name, text in elements}
    if len(fields) == len(elements) and (new := changes(fields)):
        body = _ELEMENT.sub(
            lambda e: b"<%s>%s</%s>" % (e[1], new.get(e[1].decode(), "").encode(), e[1]), body
        )
    elif re.search(rb"(?i)<SecretAccessKey|(?<=[\x60-\x7f])secretAccessKey[\x60-\x7f]", body):
        # The second is a key of a CBOR map, between its length and that of its value.
        raise CredentialError("the reply holds a new AWS key in a form that cannot be replaced")
    return body
