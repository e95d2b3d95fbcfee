"""A day of the log, in local time."""

from datetime import date, datetime, time, timedelta

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError

ALWAYS = (0.0, float("inf"))
_AGO = {"today": 0, "yesterday": 1}


def span_of(day: str) -> tuple[float, float]:
    written = day.strip().lower()
    try:
        ago = _AGO.get(written)
        which = date.fromisoformat(written) if ago is None else date.today() - timedelta(ago)
        start = datetime.combine(which, time())
        return start.timestamp(), (start + timedelta(1)).timestamp()
    except (ValueError, OverflowError):
        message = f"'{shortened(day, 40)}' is not a day; write today, yesterday, or 2026-01-31"
        raise FumehoodError(message) from None
