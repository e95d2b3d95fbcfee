"""The agent loop, its tools, and the two providers' protocols."""

from .messages import format_result
from .progress import Observer, TaskResult, ended
