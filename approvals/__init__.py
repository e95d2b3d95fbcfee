"""A durable queue of questions, remembered answers, and the prompt.

`prompt` and `render` are imported by name when they are needed, because rich is slow to load.
"""

from .question import Answer, Item, Question, State
from .queue import DEFAULT_EXPIRY, SCHEMA, Grant, Queue, new_id
from .scope import Scope, Shape, scope_for_command, scopes_for_paths
from .text import elided, pieces, shortened, visible
