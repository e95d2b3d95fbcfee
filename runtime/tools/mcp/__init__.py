"""Runs MCP servers in sandboxes. Only `client` and `transports` import the slow-loading SDK."""
