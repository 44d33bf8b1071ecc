"""The link to vLLM-Omni's duplex endpoint. A server has one plugin, and each kind of plugin has a file."""
