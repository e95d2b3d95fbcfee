"""Imports DBOS, or says how to install it."""

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

try:
    import dbos
    import sqlalchemy
except ImportError:
    _FIX = "install fumehood with its extra: `pip install 'fumehood[workflows]'`"
    _MESSAGE = "workflows need DBOS, which is not installed"
    raise FumehoodError(_MESSAGE, Outcome.FAILED, _FIX) from None

__all__ = ["dbos", "sqlalchemy"]
