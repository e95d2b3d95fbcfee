"""The ports of a network namespace."""

from pathlib import Path

CONNECT_SECONDS = 10
_LISTENING = "0A"


def listening_ports(tables: Path) -> set[int]:
    """`tables` is a process's `net` folder in /proc."""
    rows = (row.split() for table in tables.glob("tcp*") for row in table.read_text().splitlines())
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
