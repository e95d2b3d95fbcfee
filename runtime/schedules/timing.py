"""When a schedule is due: a cron line in a time zone, or an interval.

DBOS knows only cron lines, and reads them with croniter. So does this, so that the two agree.
"""

import math
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count, islice
from zoneinfo import ZoneInfo, available_timezones

from croniter import CroniterError, croniter
from pydantic import BaseModel, ConfigDict

from fumehood.runtime.errors import FumehoodError

_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60}
_SPAN = re.compile(r"([0-9]{1,6}) ?([wdhm]) ?")
_LONGEST = 366 * 86400
_RANDOM = re.compile(r"(?<![a-z])[rh](?![a-z])")  # Each reader of the line would draw anew.
_CRON_FIX = 'write five fields, as in "30 2 * * mon-fri": minute, hour, day, month and weekday'


class Timing(BaseModel):
    """A cron line or an interval, stored by field name."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    cron: str = ""
    seconds: int = 0
    zone: str
    anchor: int
    """When it was added. An interval counts from then."""

    @classmethod
    def of(cls, cron: str | None, every: str | None, zone: str | None, now: float) -> "Timing":
        if (cron is None) == (every is None):
            raise FumehoodError("a schedule needs either a cron line or an interval")
        common = cls(zone=_own_zone() if zone is None else _zone(zone), anchor=int(now))
        if every is not None:
            return common.model_copy(update={"seconds": _interval(every)})
        line = " ".join((cron or "").lower().split())
        has_shape = len(line.split()) == 5 or re.fullmatch(r"@[a-z]+", line)
        if not has_shape or len(line) > 400 or not line.isascii() or _RANDOM.search(line):
            raise FumehoodError(f"{line[:80]!r} is no cron line", fix=_CRON_FIX)
        if not croniter.is_valid(line):
            raise FumehoodError(f"{line[:80]!r} is no valid cron line", fix=_CRON_FIX)
        timing = common.model_copy(update={"cron": line})
        try:
            next(timing.after(now))
        except CroniterError:
            raise FumehoodError(f"the cron line {line!r} names a day that never comes") from None
        return timing

    def __str__(self) -> str:
        if self.cron:
            return f"{self.cron} ({self.zone})"
        unit, size = next(pair for pair in _UNITS.items() if self.seconds % pair[1] == 0)
        return f"every {self.seconds // size}{unit}"

    @property
    def crontab(self) -> tuple[str, str]:
        """The line and the zone that DBOS is given. For an interval they may name more times."""
        if self.cron:
            return self.cron, self.zone
        at, step = datetime.fromtimestamp(self.anchor, UTC), math.gcd(self.seconds, 86400)
        if step % 3600:
            return f"{at.second} {_each(at.minute, math.gcd(step // 60, 60), 60)} * * * *", "UTC"
        return f"{at.second} {at.minute} {_each(at.hour, step // 3600, 24)} * * *", "UTC"

    def is_due_at(self, moment: float) -> bool:
        """For one of the times of its `crontab`."""
        return not self.seconds or (moment - self.anchor) % self.seconds == 0

    def after(self, moment: float) -> Iterator[float]:
        if self.seconds:
            last = moment - (moment - self.anchor) % self.seconds
            return (round(last) + n * self.seconds for n in count(1))
        times = croniter(self.cron, self.local(moment))
        return (times.get_next(datetime).timestamp() for _ in count())

    def latest(self, now: float, most: int, since: float) -> list[float]:
        """The last times up to `now`, oldest first. None is as early as `since`."""
        start = now - most * self.seconds
        if self.cron:  # Backwards, croniter is not sure to find the times that it finds forwards.
            times = croniter(self.cron, self.local(now))
            for _ in range(most + 2):
                if (start := times.get_prev(datetime).timestamp()) <= since:
                    break
        found = islice(self.after(max(start, since)), 2 * most + 10)
        return [moment for moment in found if moment <= now][-most:]

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, ZoneInfo(self.zone))

    def stamp(self, moment: float) -> str:
        """Two times with one stamp are one run.

        When the clocks go back, DBOS fires at each time of the repeated hour twice. That is right
        only for what is due in every hour.
        """
        if self.seconds or croniter.expand(self.cron)[0][1] in (["*"], list(range(24))):
            return datetime.fromtimestamp(moment, UTC).strftime("%Y%m%d-%H%Mz")
        return self.local(moment).strftime("%Y%m%d-%H%M")

    def coming(self, now: float) -> Iterator[datetime]:
        seen = {self.stamp(moment) for moment in self.latest(now, 60, max(self.anchor, now - 7200))}
        for moment in self.after(now):
            if (stamp := self.stamp(moment)) not in seen:
                seen.add(stamp)
                yield self.local(moment)


def _each(first: int, step: int, whole: int) -> str:
    return ",".join(map(str, range(first % step, whole, step)))


def _interval(text: str) -> int:
    written = text.strip().lower()
    seconds = sum(int(number) * _UNITS[unit] for number, unit in _SPAN.findall(written[:100]))
    if _SPAN.sub("", written) or len(written) > 100 or not 0 < seconds <= _LONGEST:
        fix = "write from 1m to 366d, in whole minutes or more: 15m, 1h30m, 2d, 1w"
        raise FumehoodError(f"{text[:80]!r} is no interval", fix=fix)
    return seconds


def _zone(name: str) -> str:
    known = {zone.lower(): zone for zone in available_timezones() - {"localtime"}}
    if found := known.get(name.strip().lower().replace(" ", "_")):
        return found
    raise FumehoodError(f"{name[:80]!r} is no time zone", fix="name one like Europe/Berlin, or UTC")


def _own_zone() -> str:
    """By name, so that a schedule keeps it when the machine travels."""
    named = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if named.startswith("/"):
        file = os.path.realpath(named)
        named = file.rpartition("/zoneinfo/")[2] if os.path.exists(named) else "UTC"
    try:
        return _zone(named)
    except FumehoodError:
        message = "this machine's time zone has no name"
        raise FumehoodError(message, fix="give the schedule one, like Europe/Berlin") from None
