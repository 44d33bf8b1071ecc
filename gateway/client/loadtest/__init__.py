"""`duplex-gateway replay`: many scheduled calls at once, and a report on their times."""
