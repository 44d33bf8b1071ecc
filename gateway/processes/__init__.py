"""The life of `serve`: one process, or several on one port."""
