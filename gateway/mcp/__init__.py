"""The way to the operator's MCP servers."""
