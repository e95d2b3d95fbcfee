"""The agent loop, its tools, and the two providers' protocols."""

from .offer import Offer
from .progress import Observer, TaskResult, ended
from .providers.provider import Provider
from .telling import told

__all__ = ["Observer", "Offer", "Provider", "TaskResult", "ended", "told"]
