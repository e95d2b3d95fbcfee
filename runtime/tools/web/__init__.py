"""The `fetch` tool: a web page as text."""
