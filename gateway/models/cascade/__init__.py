"""The default model: speech to text, a language model, then text to speech."""
