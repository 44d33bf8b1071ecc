"""A reply's start, its life and its playback."""
