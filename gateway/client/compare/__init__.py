"""`duplex-gateway compare`: two runs of the same calls, turn by turn."""
