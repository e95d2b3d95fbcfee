"""DBOS, or how to get it."""

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

try:
    import dbos
    import sqlalchemy
except ImportError:
    _FIX = "install fumehood with its extra: `pip install 'fumehood[workflows]'`"
    raise FumehoodError(
        "workflows need DBOS, which is not installed", Outcome.FAILED, _FIX
    ) from None

__all__ = ["dbos", "sqlalchemy"]
