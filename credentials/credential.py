"""A secret's value with what belongs to it, read from the formats that tools print.

Guarantees: no error repeats any of the text, and text that could mean two values is refused.
"""

import base64
import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from fumehood.frozen import frozen
from fumehood.lazy_regex import lazy_regex

from .binding import checked_value
from .errors import CredentialError

JWT = lazy_regex(r"(eyJ[\w-]+\.(eyJ[\w-]+)\.)[\w-]+", re.ASCII)
_ASSIGNMENT = lazy_regex(r"(?m)^[ \t]*(?:export +)?(\w+) *= *(['\"]?)(.*?)\2[ \t\r]*$")
_VALUE_KEYS = ("accesstoken", "token", "secret", "password")
_EXPIRY_KEYS = [
    "expiration",
    "credentialexpiration",
    "expirationtimestamp",
    "passwordexpiryutc",
    "expiresat",
    "expiry",
]
_NOT_AWS = (
    "an AWS key must be like KEY_ID:SECRET_KEY[:SESSION_TOKEN], or as "
    "`aws configure export-credentials` prints it"
)


@frozen
class Credential:
    """What is sent, or signed with, in the place of a placeholder."""

    value: str = field(repr=False)
    user: str = field(default="", repr=False)
    """A login's user name, or the id of an AWS key."""
    session_token: str = field(default="", repr=False)
    expires: float = math.inf


def normal_key(key: str) -> str:
    """`access_token` is `accessToken`, and `AWS_SESSION_TOKEN` is `SessionToken`."""
    return re.sub(r"^aws_|[_-]", "", key.lower())


def from_output(text: str) -> Credential:
    """One line, a JSON object with a token, or the answer of git's or Docker's helper."""
    text = text.strip()
    if not text.startswith("{") and "\n" not in text and not text.startswith("password="):
        value = checked_value(text)
        return Credential(value, expires=_expiry_of_jwt(value))
    fields = _fields(text)
    with contextlib.suppress(KeyError, ValueError, TypeError):  # An entry of Docker's `auths`.
        user, password = base64.b64decode(fields["auth"], validate=True).decode().split(":", 1)
        fields = {"username": user, "password": password}
    found = next((fields[key] for key in _VALUE_KEYS if isinstance(fields.get(key), str)), None)
    if found is None:
        raise CredentialError("it is neither one line, nor has it a `token` or a `password` field")
    user, value = str(fields.get("username", "")), checked_value(found)
    if not user.isprintable():
        raise CredentialError("its user name has control characters")
    return Credential(value, user, expires=min(_expiry(fields), _expiry_of_jwt(value)))


def aws_key(text: str) -> Credential:
    """From any format of `export-credentials`, one profile of a file, or a line with colons."""
    text = text.strip()
    if short := re.fullmatch(r"([^\s:{]+):([^\s:]+)(?::(\S+))?", text):
        names = ("accesskeyid", "secretaccesskey", "sessiontoken")
        return aws_key_in(dict(zip(names, short.groups(""), strict=True)))
    return aws_key_in(_fields(text))


def aws_key_in(fields: Mapping[str, Any]) -> Credential:
    """The keys of `fields` are normalised."""
    key_id = fields.get("accesskeyid") or fields.get("accesskey")
    key = fields.get("secretaccesskey") or fields.get("secretkey")
    token = fields.get("sessiontoken") or fields.get("securitytoken") or ""
    if not (isinstance(key_id, str) and isinstance(key, str) and isinstance(token, str)):
        raise CredentialError(_NOT_AWS)
    if not re.fullmatch(r"[\w.+@-]{3,128}", key_id, re.ASCII):
        raise CredentialError(_NOT_AWS)
    return Credential(checked_value(key), key_id, token and checked_value(token), _expiry(fields))


def aws_text(key: Credential) -> str:
    """For the store. `aws_key` reads it."""
    fields = {"AccessKeyId": key.user, "SecretAccessKey": key.value}
    return json.dumps(fields | {"SessionToken": key.session_token})


def _fields(text: str) -> dict[str, Any]:
    if not text.startswith("{"):
        pairs = [(normal_key(name), value) for name, _, value in _ASSIGNMENT.findall(text)]
        if len(dict(pairs)) < len(set(pairs)):
            raise CredentialError("it has several values for one field")
        return dict(pairs)
    try:
        fields = {normal_key(key): value for key, value in json.loads(text).items()}
    except (ValueError, RecursionError):
        raise CredentialError("it starts like JSON, and is not valid JSON") from None
    for key in ("credentials", "status"):  # As `aws sts` and kubectl's plugins wrap theirs.
        if isinstance(inner := fields.get(key), dict):
            return {normal_key(key): value for key, value in inner.items()}
    return fields


def _expiry(fields: Mapping[str, Any]) -> float:
    from datetime import datetime

    with contextlib.suppress(KeyError, ValueError, TypeError, OverflowError):
        return time.time() + int(fields["expiresin"])
    for given in (str(fields[key]) for key in _EXPIRY_KEYS if key in fields):
        with contextlib.suppress(ValueError, OverflowError):
            return float(given) if given.isdigit() else datetime.fromisoformat(given).timestamp()
    return math.inf


def _expiry_of_jwt(value: str) -> float:
    if found := JWT.fullmatch(value):
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return float(int(json.loads(base64.urlsafe_b64decode(found[2] + "=="))["exp"]))
    return math.inf
