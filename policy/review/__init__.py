"""Tools for whoever writes a policy. No verdict of a call depends on them."""

from .compare import Difference, Direction, compare, gains
from .expectations import Expectation, check_expectations
from .lint import PolicyWarning, lint
from .quoting import exact_pattern, quoted
