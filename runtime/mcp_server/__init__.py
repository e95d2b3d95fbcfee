"""fumehood as an MCP server."""
