"""Bytes to media and back. The names below are the public ones."""

from duplex_codecs.errors import MediaError
from duplex_codecs.pictures import EncodedPicture
from duplex_codecs.tiler import composite, fit

__all__ = ["EncodedPicture", "MediaError", "composite", "fit"]
