"""OpenAI Live, the protocol for full-duplex models."""
