"""OAuth logins to remote MCP servers."""
