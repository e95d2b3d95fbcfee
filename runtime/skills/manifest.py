"""A lenient parser for SKILL.md. Most violations of the Agent Skills format are only warnings."""

import hashlib
import io
import json
import os
import re
from dataclasses import field, replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import PolicyError
from fumehood.runtime.errors import FumehoodError

from .cache import read_cache, write_cache
from .fields.keys import plain_key
from .fields.restrictions import Restrictions, restrictions_in, with_sidecar
from .fields.tool_rules import entries_in

MAX_BYTES = 1 << 20
_MAX_NAME, _MAX_DESCRIPTION = 64, 1024
_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+([^\s\"'|>{].*(?:\n[ \t]+\S.*)*)$", re.MULTILINE)
_MAX_ARGUMENTS = 32
_YAML_READER = Path(__file__).parents[2] / "policy/files/document.py"
_Fields = tuple[dict[str, Any], list[str]]  # With the warnings about them.


@frozen
class SkillManifest:
    """The front matter and body of a SKILL.md."""

    name: str
    description: str
    body: str
    allowed_tools: tuple[str, ...]
    metadata: dict[str, Any]
    warnings: tuple[str, ...]
    positional: bool = False
    """It takes arguments, so `$1` in its text is an argument, not a price or a shell variable."""
    arguments: tuple[str, ...] = ()
    """The names of its arguments, in order."""
    hooks: object = None
    """As they are written."""
    restrictions: Restrictions = field(default_factory=Restrictions)

    @property
    def implicit(self) -> bool:
        """The model may choose it."""
        return self.restrictions.implicit


def manifest_in(folder: Path) -> Path | None:
    try:
        names = sorted(name for name in os.listdir(folder) if name.lower() == "skill.md")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return folder / names[0] if names else None


def read_manifest(file: Path, folder_name: str, state: Path | None = None) -> SkillManifest:
    if not file.is_file():
        raise FumehoodError(f"{file}: this is not a file, or it is a link that leads nowhere")
    with file.open("rb") as opened:
        manifest = parse_manifest(opened.read(MAX_BYTES + 1), file, folder_name, state=state)
    return replace(manifest, restrictions=with_sidecar(manifest.restrictions, file.parent))


def parse_manifest(
    data: bytes,
    file: PurePath,
    folder_name: str,
    *,
    bare: bool = False,
    is_agent: bool = False,
    state: Path | None = None,
) -> SkillManifest:
    """With `bare`, the front matter is optional, as it is for a plugin's command."""
    misnamed = f"the file should be called SKILL.md, not {file.name}"
    warnings = [] if file.name == "SKILL.md" else [misnamed]
    text = _text_of(data, file)
    if bare and not _FENCE.match(text.lstrip()):
        text = f"---\nname:\n---\n{text}"
    fences = list(islice(_FENCE.finditer(text), 2))
    if not fences or text[: fences[0].start()].strip():
        raise FumehoodError(
            f"{file}:1: it must start with `---`, a name and a description, and `---`"
        )
    first_line = text.count("\n", 0, fences[0].start()) + 1
    if len(fences) < 2:
        raise FumehoodError(f"{file}:{first_line}: this `---` is never closed by another")
    head = text[fences[0].end() : fences[1].start()]
    fields, flaws = _cached_fields(head, str(file), first_line, state)
    warnings += flaws

    def words(key: str) -> str:
        value = fields.get(key)
        if not isinstance(value, str | None):
            raise FumehoodError(f"{file}:{first_line}: `{key}` must be text; put it in quotes")
        return (value or "").strip()

    name, description = _name(words("name"), folder_name, warnings), words("description")
    if not description:
        warnings.append("it has no description")
    elif len(description) > _MAX_DESCRIPTION:
        warnings.append(
            f"its description has {len(description):,} characters, over {_MAX_DESCRIPTION:,}"
        )
    when = next((v for key, v in fields.items() if plain_key(key) == "whentouse"), None)
    description = f"{description} {when}".strip() if isinstance(when, str) else description
    metadata, arguments = fields.get("metadata") or {}, _argument_names(fields.get("arguments"))
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        warnings.append("its metadata should map names to text alone")
    return SkillManifest(
        name,
        description,
        text[fences[1].end() :].strip(),
        entries_in(fields.get("allowed-tools")),
        metadata if isinstance(metadata, dict) else {},
        tuple(warnings),
        "argument-hint" in fields or bool(arguments),
        arguments,
        fields.get("hooks"),
        restrictions_in(fields, is_agent=is_agent),
    )


def _text_of(data: bytes, file: PurePath) -> str:
    if len(data) > MAX_BYTES:
        raise FumehoodError(f"{file}: a SKILL.md may be at most {MAX_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FumehoodError(f"{file}:{line}: this is not UTF-8 text; save it as UTF-8") from None


def _cached_fields(head: str, file: str, first_line: int, state: Path | None) -> _Fields:
    """Kept for the very text and parser that they came from, since YAML is slow to import."""
    if state is None or ("&" in head and "*" in head):  # Aliases, written out, may be huge.
        return _fields(head, file, first_line)
    parser = [source.read_bytes() for source in (Path(__file__), _YAML_READER)]
    digest = hashlib.sha256(ascii((head, first_line, parser)).encode()).hexdigest()
    name = f"front-matter-{hashlib.sha256(os.fsencode(file)).hexdigest()[:24]}"
    if cached := read_cache(state, name, lambda d: (dict(d["fields"]), [*d["warnings"]]), digest):
        return cached
    fields, warnings = _fields(head, file, first_line)
    write_cache(state, name, {"digest": digest, "fields": fields, "warnings": warnings})
    return fields, warnings


def _fields(head: str, file: str, first_line: int) -> _Fields:
    from fumehood.policy.files.document import read_yaml

    warnings = []
    try:
        node = read_yaml(head, file, first_line)
    except PolicyError as error:
        try:
            node = read_yaml(_PLAIN_VALUE.sub(_quoted, head), file, first_line)
        except PolicyError:
            raise error from None
        warnings.append(
            f"line {error.line} is not valid YAML, and was read as plain text; quote it"
        )
    fields = node.plain()
    if not isinstance(fields, dict):
        raise FumehoodError(f"{file}:{node.line}: expected lines such as `name: my-skill` here")
    return fields, warnings


def _quoted(found: re.Match[str]) -> str:
    key, value = found.groups()
    if value.startswith("[") and re.fullmatch(r"name|paths|.*tools", key.lower()):
        return found[0]
    return f"{key}: {json.dumps(' '.join(value.split()), ensure_ascii=False)}"


def _name(raw: str, folder_name: str, warnings: list[str]) -> str:
    if not raw:
        warnings.append("it has no name, so its folder's is used")
    name = re.sub(r"[^\w.-]+", "-", (raw or folder_name).lower()).strip("-")[:128] or "unnamed"
    if raw and (len(raw) > _MAX_NAME or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", raw)):
        rule = f"up to {_MAX_NAME} small letters, digits and hyphens"
        warnings.append(f"its name should be {rule}; it goes by {name}")
    if raw and name != folder_name.lower():
        warnings.append(f"its name, {name}, is not that of its folder, {folder_name}")
    return name


def _argument_names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value or ""]
    text = " ".join(str(item.get("name") if isinstance(item, dict) else item) for item in items)
    return tuple(re.findall(r"\w[\w-]*", text[:2000])[:_MAX_ARGUMENTS])
