"""`doctor`: checks that this machine can run calls, by running some."""

from .check import Check
from .checks import doctor

__all__ = ["Check", "doctor"]
