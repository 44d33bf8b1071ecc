"""Scores how a model takes turns, on clips in the layout of Full-Duplex-Bench."""
