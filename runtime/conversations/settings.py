"""What a conversation was begun with, so that it is resumed no less strictly."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypedDict

from fumehood.frozen import frozen
from fumehood.runtime.agent.providers.profile import Endpoint, Profile
from fumehood.runtime.agent.providers.provider import VENDORS, checked_effort
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.policies import given_as_text, given_from_text
from fumehood.runtime.state.state import State


class Options(TypedDict, total=False):
    """Keyword arguments that override the profile's settings."""

    profile: str | None
    model: str | None
    base_url: str | None
    effort: str | None
    timeout: float | None
    max_turns: int | None
    max_tokens: int | None
    max_seconds: float | None
    tools: Sequence[str] | None
    learn: bool | None


@frozen
class Settings:
    """The `settings` column of a stored conversation."""

    profile: Profile
    given: Mapping[str, bytes | None]
    """The `--policy` files. Their content binds even if they are gone."""
    backend: str
    image: str | None
    tmp: str
    """The name of the folder that has its /tmp."""

    def plain(self) -> str:
        given = given_as_text(self.given)
        plain: dict[str, Any] = asdict(self) | {"given": given}
        for endpoint in plain["profile"]["models"]:  # A login in a URL is a secret.
            if url := endpoint["base_url"]:
                endpoint["base_url"] = _without_login(url)
        return json.dumps(plain)

    @classmethod
    def parse(cls, text: str) -> "Settings":
        plain = json.loads(text)
        fields = plain["profile"]
        fields["models"] = tuple(Endpoint(**endpoint) for endpoint in fields["models"])
        fields["tools"] = None if fields["tools"] is None else tuple(fields["tools"])
        given = given_from_text(plain["given"])
        return cls(**plain | {"profile": Profile(**fields), "given": given})


def _located(endpoint: Endpoint) -> Endpoint:
    """Pin the base URL, or a resume in another shell could send the history to another host."""
    variable = f"{VENDORS.get(_protocol(endpoint.model))}_BASE_URL"
    return replace(endpoint, base_url=endpoint.base_url or os.environ.get(variable) or None)


def _protocol(model: str) -> str:
    return model.partition(":")[0].strip().lower()


def _without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def _named(model: str, url: str | None, known: Sequence[Endpoint], *, stays: bool) -> Endpoint:
    """A known server keeps its key. With `stays`, another model is sought on the same server."""
    similar = [e for e in known if _protocol(e.model) == _protocol(model)]
    similar.sort(key=lambda endpoint: endpoint.model != model)
    if url:
        place = _without_login(url).rstrip("/")
        similar = [e for e in similar if _without_login(e.base_url or "").rstrip("/") == place]
        if not similar:
            return Endpoint(model, url)
    if similar and similar[0].model == model:
        return replace(similar[0], base_url=url or similar[0].base_url)
    if similar and (url or stays):  # Limits and prices belong to the other model.
        return Endpoint(model, url or similar[0].base_url, similar[0].key)
    return _located(Endpoint(model))


def profile_for(options: Options, earlier: Profile | None, state: State) -> Profile:
    from fumehood.runtime.agent.providers.profiles import profile_named  # It brings pydantic.

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    name, model, url = options.get("profile"), options.get("model"), options.get("base_url")
    # Without FUMEHOOD_HOME, the user's settings are not in the folder of the state.
    profile = earlier if earlier and not name else profile_named(name, state.user_policy.parent)
    models = profile.models or (Endpoint(os.environ.get("FUMEHOOD_MODEL", "")),)
    if profile is not earlier:
        models = tuple(map(_located, models))
    if model or url:
        models = (_named(model or models[0].model, url, models, stays=bool(earlier or name)),)
    if effort := options.get("effort"):
        profile = replace(profile, effort=checked_effort(effort))
    chosen = profile.effort if effort else None
    models = tuple(replace(e, effort=chosen or e.effort or profile.effort) for e in models)
    limits = ("timeout", "max_turns", "max_tokens", "max_seconds")
    given = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() & set(limits) - {"max_turns"}:  # With no turn, the task just ends.
        if not (isinstance(value := given[key], int | float) and 0 < value < math.inf):
            what = "a time limit" if key in ("timeout", "max_seconds") else key
            unit = " of seconds" if "time" in what else ""
            raise FumehoodError(f"{what} must be a number{unit} above 0")
    if (tools := options.get("tools")) is not None:
        given["tools"] = (tools,) if isinstance(tools, str) else tuple(tools)
    changed = {key: given[key] for key in given.keys() & {*limits, "tools", "learn"}}
    return replace(profile, models=models, **changed)  # type: ignore[arg-type]
