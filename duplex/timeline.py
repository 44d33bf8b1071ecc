"""Media time is a count of microphone samples."""

RATE = 16_000


def to_ms(samples: int, rate: int = RATE) -> int:
    return samples * 1000 // rate


def to_samples(ms: float, rate: int = RATE) -> int:
    return round(ms * rate / 1000)
