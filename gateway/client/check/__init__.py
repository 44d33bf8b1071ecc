"""`duplex-gateway check`: a short scripted call that shows whether a worker and this gateway agree."""
