"""File times come from a clock that moves in ticks of some milliseconds."""

import time

_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 50_000_000


def file_time() -> int:
    """No change to a file gets an earlier time than this from now on."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def wait_past(moment_ns: int) -> None:
    """Return once any change to a file gets a later time than `moment_ns`."""
    while 0 <= moment_ns - file_time() < _LONGEST_TICK_NS:
        time.sleep(0.0005)


def is_settled(ctime_ns: int) -> bool:
    """Whether a further change is sure to alter this time."""
    whole_seconds = ctime_ns % 1_000_000_000 == 0  # Some file systems keep no more than that.
    margin = 2_000_000_000 if whole_seconds else _LONGEST_TICK_NS
    return ctime_ns + margin < time.time_ns()
