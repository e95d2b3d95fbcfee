"""Pydantic AI under the gate. It needs `pip install 'fumehood[pydantic-ai]'`."""

from fumehood.runtime.adapters.pydantic_ai import FumehoodWorkspace

__all__ = ["FumehoodWorkspace"]
