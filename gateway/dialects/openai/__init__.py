"""OpenAI Realtime, with its GA and beta names."""
