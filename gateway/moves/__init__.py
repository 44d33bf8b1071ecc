"""Handing calls from a draining gateway to another."""
