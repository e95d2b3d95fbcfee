"""`doctor`: checks that this machine can run calls, by running some."""

from .checks import doctor
from .fixture import Check
