"""A reply's life and its playback, with one policy for duplex models and one for turn-based ones."""
