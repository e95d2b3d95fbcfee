"""MCP both ways: using servers behind the glass, and being one.

The SDK takes a second to load, so only `link`, `wires` and `serving` import it.
"""
