"""deepagents under the gate. It needs `pip install 'fumehood[deepagents]'`."""

from fumehood.runtime.adapters.deepagents import FumehoodBackend

__all__ = ["FumehoodBackend"]
