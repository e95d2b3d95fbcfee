"""Expressions, and text with `${{ expressions }}` in it.

Guarantees: an expression sees only plain data, and calls only `FUNCTIONS`. It has no loop, power
or repetition, and the values that it handles are counted, so it takes a moment at most.
"""

import ast
import json
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any

import simpleeval

MAX_LENGTH = 1000
MAX_EMBEDDED = 50
MAX_TEXT = 1 << 20
MAX_HANDLED = 4 << 20
MAX_DEPTH = 50
_MAX_NUMBER = 1e18
_EMBEDDED = re.compile(r"\$\{\{(.*?)(\}\}|\Z)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


class ExpressionError(ValueError):
    """An expression is invalid, or cannot be evaluated."""


def as_text(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return _joined(iter([value]))
    return _joined(json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value))


def _joined(pieces: Iterator[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_TEXT:
            raise ExpressionError(f"a value may have {MAX_TEXT:,} characters; use a file")
        kept.append(piece)
    return "".join(kept).encode(errors="replace").decode()


def decoded(text: str) -> Any:
    """Parses JSON. The depth is limited, since storing and printing a value recurse."""
    level = [value := json.loads(text)]
    for _ in range(MAX_DEPTH + 1):
        holders = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for held in holders if isinstance(held, list | ValuesView) for v in held]
    if level:
        raise ExpressionError(f"a value may be nested {MAX_DEPTH} deep")
    return value


def _numeric(work: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def checked(a: Any, b: Any) -> Any:
        if not all(isinstance(n, int | float) and abs(n) < _MAX_NUMBER for n in (a, b)):
            raise ExpressionError("this needs two numbers below 1e18; number(text) makes one")
        return work(a, b)

    return checked


def number(text: object) -> int | float:
    if not abs(value := float(str(text))) < _MAX_NUMBER:
        raise ValueError(f"{text} is no number below 1e18")
    return int(str(text)) if str(text).strip().lstrip("+-").isdigit() else value


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "ends_with": str.endswith,
    "json": decoded,
    "len": len,
    "lines": lambda text: [line for line in re.split(r"\r?\n", text) if line.strip()],
    "lower": str.lower,
    "number": number,
    "starts_with": str.startswith,
    "text": as_text,
    "trim": str.strip,
}
_ARITHMETIC = {
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_OPERATORS = simpleeval.DEFAULT_OPERATORS | {k: _numeric(work) for k, work in _ARITHMETIC.items()}
_ALLOWED = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Subscript, ast.Slice, ast.Call, ast.IfExp),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Add),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
    *_ARITHMETIC,
)


class _Keys(ast.NodeTransformer):
    """`a.b` means `a["b"]`, so no attribute of any object is ever looked up."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Subscript(self.visit(node.value), ast.Constant(node.attr), ast.Load())


class _Evaluator(simpleeval.EvalWithCompoundTypes):  # type: ignore[misc,no-any-unimported]
    """For all the expressions of one text."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        super().__init__(_OPERATORS, dict(FUNCTIONS), {**_CONSTANTS, **names}, allowed_attrs={})
        self._handled = 0

    def _check_disallowed_items(self, item: object) -> None:
        """It is given each node's value, in which simpleeval would search for modules."""
        self._handled += len(item) if isinstance(item, str | list) else 0
        if self._handled > MAX_HANDLED:
            raise ExpressionError(f"it handles over {MAX_HANDLED:,} characters; use a command")


class Expression:
    """One parsed and validated expression."""

    def __init__(self, text: str) -> None:
        self.text = text = text.strip()
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"an expression may have {MAX_LENGTH:,} characters")
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _Keys().visit(ast.parse(f"({text}\n)", mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            hint = "; write and, or, not" if re.search(r"&&|\|\||!(?!=)", text) else ""
            raise ExpressionError(f"{text!r} is not an expression{hint}") from None
        self.paths: list[tuple[str, ...]] = []
        """The names and constant keys that it reads: `("steps", "test", "output")`."""
        try:
            self._check(self._tree, ())
        except RecursionError:
            raise ExpressionError(f"{text!r} is nested too deeply") from None

    def _check(self, node: ast.AST, keys: tuple[str, ...]) -> None:
        match node:
            case ast.Subscript(value=value, slice=ast.Constant(value=str(key))):
                self._check(value, (key, *keys))
            case ast.Name(id=name):
                if name not in _CONSTANTS:
                    self.paths.append((name, *keys))
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
                for argument in node.args:
                    self._check(argument, ())
            case ast.Call():
                known = ", ".join(FUNCTIONS)
                raise ExpressionError(f"{self.text!r} may call only these functions: {known}")
            case ast.Constant(value=value) if not isinstance(value, str | int | float | None):
                raise ExpressionError(f"{self.text!r} has a value that JSON has not")
            case _ if not isinstance(node, _ALLOWED):
                raise ExpressionError(f"{self.text!r}: expressions have no {type(node).__name__}")
            case _:
                for child in ast.iter_child_nodes(node):
                    self._check(child, ())

    def value(self, evaluator: _Evaluator) -> Any:
        try:
            return evaluator.eval(self.text, self._tree)
        except KeyError as error:
            raise ExpressionError(f"{self.text!r}: there is no {error} in it") from None
        except _FAULTS as error:
            raise ExpressionError(f"{self.text!r}: {str(error)[:300]}") from None


_FAULTS = (
    *(simpleeval.InvalidExpression, ArithmeticError, LookupError),
    *(RecursionError, TypeError, ValueError),
)


class Template:
    """Text with `${{ expressions }}` in it."""

    def __init__(self, text: str) -> None:
        self._parts: list[str | Expression] = []
        if len(pieces := _EMBEDDED.split(text, MAX_EMBEDDED + 1)) > 3 * MAX_EMBEDDED + 1:
            raise ExpressionError(f"a text may have {MAX_EMBEDDED} expressions")
        for plain, inner, end in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            if not end:
                raise ExpressionError("a ${{ is never closed with }}")
            self._parts += [*filter(None, [plain]), Expression(inner)]
        self._parts += filter(None, pieces[-1:])
        self.source = text
        self.paths = [path for p in self._parts if isinstance(p, Expression) for path in p.paths]

    @classmethod
    def bare(cls, text: str) -> "Template":
        """One expression, with or without the braces."""
        made = cls(text.strip())
        if "${{" not in text:
            made._parts = [expression := Expression(text)]
            made.paths = expression.paths
        if len(made._parts) != 1:
            raise ExpressionError("write one expression, with nothing outside of its ${{ }}")
        return made

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and other.source == self.source

    def __hash__(self) -> int:
        return hash(self.source)

    def text(self, names: Mapping[str, Any]) -> str:
        evaluator = _Evaluator(names)
        values = (p if isinstance(p, str) else p.value(evaluator) for p in self._parts)
        try:
            return _joined(map(as_text, values))
        except _FAULTS as error:
            raise ExpressionError(str(error)) from None

    def value(self, names: Mapping[str, Any]) -> Any:
        """If it is nothing but one expression, its value keeps its type."""
        if len(self._parts) != 1 or isinstance(only := self._parts[0], str):
            return self.text(names)
        value = only.value(_Evaluator(names))
        try:
            return as_text(value) if isinstance(value, str) else decoded(as_text(value))
        except _FAULTS as error:
            raise ExpressionError(str(error)) from None
