"""Adapting a tool's JSON Schema to what servers accept.

A schema only guides the model, and the tool checks its own arguments. So an adapted schema may
allow more than the original. The input may be any JSON: depth and size are bounded.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fumehood.runtime.agent.messages import Tool

_Json = dict[str, Any]
_MAX_DEPTH, _MAX_REFERENCES, _MAX_REMARK = 24, 200, 600
_UNIONS = ("oneOf", "anyOf")
_NOT_AT_TOP = {*_UNIONS, "allOf", "not", "enum", "const", "if", "then", "else", "$ref"}
_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SIMPLE = {"type", "description", "properties", "required", "items", "enum"}
_LIMITS = ("default", "const", "format", "pattern", "minimum", "maximum", "maxLength", "maxItems")


def adapted(tool: Tool, *, simple: bool) -> Tool:
    """With `simple`, only the few keywords that every server knows are left."""
    walk = _Walk(tool.schema, simple=simple)
    top, forms = walk.flattened(tool.schema, 0)
    schema = walk.cleaned({"properties": {}, **top, "type": "object"}, 0)
    description = tool.description
    if forms := [form for form in forms if form]:
        sets = "; or ".join(", ".join(form) for form in forms)[:_MAX_REMARK]
        description += f"\nGive the arguments of one of these forms: {sets}."
    return Tool(tool.name, description, schema)


def with_plain_keys(tool: Tool) -> Tool:
    """Anthropic refuses other names of arguments, so those move to the description."""
    properties = tool.schema.get("properties", {})
    odd = {k: v for k, v in properties.items() if not re.fullmatch(r"[\w.-]{1,64}", k, re.ASCII)}
    if not odd:
        return tool
    schema = {**tool.schema, "additionalProperties": True}
    schema["properties"] = {key: value for key, value in properties.items() if key not in odd}
    schema["required"] = [key for key in schema.get("required", ()) if key not in odd]
    remark = f"\nIt also takes these arguments: {json.dumps(odd)[:_MAX_REMARK]}"
    return replace(tool, description=tool.description + remark, schema=schema)


def _list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _map(value: object) -> _Json:
    return dict(value) if isinstance(value, Mapping) else {}


def _required(schema: _Json) -> list[str]:
    return list(dict.fromkeys(n for n in _list(schema.get("required")) if isinstance(n, str)))


class _Walk:
    def __init__(self, root: Mapping[str, Any], *, simple: bool) -> None:
        self._root, self._simple, self._references = root, simple, _MAX_REFERENCES

    def _resolved(self, value: object) -> _Json:
        """Replace a `$ref` by what it names. Past the limit, as in a cycle, it allows anything."""
        schema = _map(value)
        while isinstance(reference := schema.pop("$ref", None), str):
            self._references -= 1
            target: Any = self._root if reference[:1] == "#" and self._references > 0 else {}
            for step in reference.split("/")[1:]:
                steps = {str(n): item for n, item in enumerate(_list(target))} or _map(target)
                target = steps.get(step.replace("~1", "/").replace("~0", "~"))
            schema = _map(target) | schema
        return schema

    def flattened(self, value: object, depth: int) -> tuple[_Json, list[list[str]]]:
        """One object with the properties of all alternatives, and what each of those requires."""
        schema = self._resolved(value) if depth < _MAX_DEPTH else {}
        top = {key: part for key, part in schema.items() if key not in _NOT_AT_TOP}
        required, forms = _required(schema), list[list[str]]()
        choices = {name: [part] for name, part in _map(schema.get("properties")).items()}
        for keyword in ("allOf", *_UNIONS):
            branches = [self.flattened(b, depth + 1)[0] for b in _list(schema.get(keyword))]
            for branch in branches:
                for name, part in branch["properties"].items():
                    if part not in choices.setdefault(name, []):
                        choices[name].append(part)
            needs = [_required(branch) for branch in branches]
            is_union = keyword in _UNIONS
            required += [n for f in needs for n in f if not is_union or all(n in g for g in needs)]
            forms += needs if is_union else ()
        top["properties"] = {n: p[0] if len(p) == 1 else {"anyOf": p} for n, p in choices.items()}
        return top | ({"required": required} if required else {}), forms

    def cleaned(self, value: object, depth: int) -> _Json:
        """Mend what older drafts allow and servers refuse."""
        schema = _map(value) if depth < _MAX_DEPTH else {}
        reference = str(schema.get("$ref", "#"))
        if self._simple or not re.match(r"#($|/\$defs/|/definitions/)", reference):
            schema = self._resolved(schema)
        if isinstance(schema.get("items"), list):
            schema["items"] = {"anyOf": schema["items"]} if schema["items"] else {}
        if self._simple:
            schema = self._simplified(schema, depth)
        kinds = _list(schema.get("type")) or [schema.get("type")]
        if any(kind not in _TYPES for kind in kinds):
            schema.pop("type", None)
        if "array" in kinds:
            schema.setdefault("items", {})
        if "required" in schema:
            schema["required"] = _required(schema)
        for key, part in list(schema.items()):
            if key == "$schema" or (key.startswith("exclusiveM") and isinstance(part, bool)):
                del schema[key]
            elif key in _MAPS:
                schema[key] = {n: self.cleaned(p, depth + 1) for n, p in _map(part).items()}
            elif key in (*_UNIONS, "allOf", "prefixItems"):
                schema[key] = [self.cleaned(p, depth + 1) for p in _list(part)] or [{}]
            elif key == "items" or (key == "additionalProperties" and isinstance(part, Mapping)):
                schema[key] = self.cleaned(part, depth + 1)
        return schema

    def _simplified(self, schema: _Json, depth: int) -> _Json:
        """A union becomes its first alternative, or one object. Limits move to the description."""
        branches = [self._resolved(b) for k in (*_UNIONS, "allOf") for b in _list(schema.get(k))]
        branches = [branch for branch in branches if branch.get("type") != "null"]
        if branches and all("properties" in branch for branch in branches):
            schema = self.flattened(schema, depth)[0] | {"type": "object"}
        elif branches:
            values = [
                _list(b.get("enum")) or ([b["const"]] if "const" in b else []) for b in branches
            ]
            first = {key: part for key, part in branches[0].items() if key not in ("enum", "const")}
            schema = (
                first
                | ({"enum": [v for each in values for v in each]} if all(values) else {})
                | schema
            )
        simple = {key: part for key, part in schema.items() if key in _SIMPLE}
        if kinds := [kind for kind in _list(schema.get("type")) if kind != "null"]:
            simple["type"] = kinds[0]
        limits = {key: schema[key] for key in _LIMITS if schema.get(key) is not None}
        if not all(isinstance(value, str) for value in _list(simple.get("enum"))):
            limits["enum"] = simple.pop("enum")
        if limits:
            simple["description"] = f"{schema.get('description', '')} {json.dumps(limits)}".strip()
        if "required" in simple:
            known = _map(schema.get("properties"))
            simple["required"] = [name for name in _required(schema) if name in known]
        return simple
