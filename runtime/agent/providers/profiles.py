"""`profiles.yaml`, beside the user's policy file. No workspace can name a model or a host."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import listed
from fumehood.runtime.skills.yaml_file import StringList, read_yaml_model
from fumehood.runtime.state.state import PathLike, places

from .profile import Endpoint, Profile
from .provider import checked_effort, checked_url, split_model


def _checked(check: Callable[[str], str]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            return check(text.strip())
        except FumehoodError as error:
            raise ValueError(str(error)) from None

    return AfterValidator(validate)


def _key_name(text: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", text):
        raise FumehoodError("give the name of a variable or secret, such as MY_KEY, and no key")
    return text


def _ungrouped(value: object) -> object:
    is_grouped = isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value)
    return str(value).replace(",", "") if is_grouped else value


def _as_models(value: object) -> object:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [{"model": item} if isinstance(item, str) else item for item in items]


_Count = Annotated[int, Field(gt=0, lt=1 << 40), BeforeValidator(_ungrouped)]
_Seconds = Annotated[float, Field(gt=0, lt=1e9), BeforeValidator(_ungrouped)]
_Dollars = Annotated[float, Field(ge=0, lt=1e6)]
_Effort = Annotated[str, _checked(checked_effort)]


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Price(_Form):
    input: _Dollars
    output: _Dollars
    cached: _Dollars | None = None
    cache_write: _Dollars | None = None


class _Model(_Form):
    model: Annotated[str, _checked(lambda text: ":".join(split_model(text)))]
    base_url: Annotated[str, _checked(checked_url)] | None = None
    key: Annotated[str, _checked(_key_name)] | None = None
    effort: _Effort | None = None
    max_output: _Count | None = None
    price: _Price | None = None

    def endpoint(self) -> Endpoint:
        """A fallback on another host must not get the provider's key unless it names it."""
        key = self.key or ("" if self.base_url else None)
        price = self.price.model_dump(exclude_none=True) if self.price else None
        return Endpoint(self.model, self.base_url, key, self.effort, self.max_output, price)


class _Settings(_Form):
    models: Annotated[list[_Model], Field(max_length=16), BeforeValidator(_as_models)] = []
    context: Annotated[_Count, Field(ge=1000)] | None = None
    max_turns: _Count | None = None
    max_tokens: _Count | None = None
    max_seconds: _Seconds | None = None
    timeout: _Seconds | None = None
    tools: StringList | None = None
    max_agents: Annotated[int, Field(gt=0, le=256)] | None = None
    agent_silence: _Seconds | None = None
    learn: bool | None = None
    effort: _Effort | None = None

    def profile(self, name: str) -> Profile:
        given = self.model_dump(exclude={"models", "tools"}, exclude_none=True)
        tools = self.tools and tuple(re.findall(r"[^\s,]+", " ".join(self.tools)))
        return Profile(name, tuple(m.endpoint() for m in self.models), tools=tools, **given)


class _File(_Form):
    version: Literal["1"]
    profiles: dict[str, _Settings | None] | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, value: object) -> object:
        return {"version": "1"} if value is None else value


def profiles_file(home: PathLike | None) -> Path:
    return places(home)[1].with_name("profiles.yaml")


def list_profiles(*, home: PathLike | None = None) -> list[Profile]:
    if not os.path.lexists(file := profiles_file(home)):
        return []
    _, form = read_yaml_model(str(file), _File)
    return [(each or _Settings()).profile(name) for name, each in (form.profiles or {}).items()]


def profile_named(name: str | None, home: PathLike | None) -> Profile:
    """With no name: FUMEHOOD_PROFILE, or else the one called `default`, or else plain settings."""
    known = {profile.name: profile for profile in list_profiles(home=home)}
    wanted = (name or os.environ.get("FUMEHOOD_PROFILE", "")).strip().lower() or "default"
    if wanted in known or wanted == "default":
        return known.get(wanted, Profile())
    others = f"; it has {listed(list(known))}" if known else ""
    message = f"there is no profile called {wanted!r} in {profiles_file(home)}{others}"
    raise FumehoodError(message, fix="fumehood profile list")
