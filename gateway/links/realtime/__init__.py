"""The link to any server of OpenAI's Realtime protocol, as a turn-based model."""
