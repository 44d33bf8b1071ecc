class MediaError(ValueError):
    """Bytes that are not the media they claim to be. The message names the cause."""
