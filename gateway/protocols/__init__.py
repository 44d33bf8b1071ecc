"""Wire formats that more than one of a dialect, a link, a worker and our client need."""
