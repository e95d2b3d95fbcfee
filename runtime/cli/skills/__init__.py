"""Commands for skills, bundles, plugins and MCP servers."""
