"""Inspect under the gate. It needs `pip install 'fumehood[inspect]'`."""

from fumehood.runtime.adapters.inspect_ai import FumehoodConfig, FumehoodSandbox

__all__ = ["FumehoodConfig", "FumehoodSandbox"]
