"""vLLM-Omni's duplex protocol, which extends OpenAI's events."""
