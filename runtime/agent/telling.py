"""What the model hears of a call."""

from dataclasses import replace

from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Outcome, Result

RESULT_BYTES = 30_000


def told(result: Result, room: int = RESULT_BYTES) -> str:
    for_model = replace(result, hints=()) if result.outcome is Outcome.APPLIED else result
    share = max(room // 2, room - min(len(result.stdout), len(result.stderr)))
    parts = [
        clipped(data, share).decode(errors="replace") for data in (result.stdout, result.stderr)
    ]
    parts += [f"[exit status {result.status}]" if result.status else "", for_model.summary()]
    return sendable("\n".join(part for part in parts if part) or "[no output]")


def sendable(text: str) -> str:
    """File names need not be UTF-8, but a request must."""
    return text.encode(errors="replace").decode()
