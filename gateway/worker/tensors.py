"""Audio, images and actions as models hand them over. Torch is recognised, never imported."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from duplex_codecs import EncodedPicture, MediaError, fit
from duplex_codecs.pcm import from_floats
from duplex_codecs.pictures import encode_jpeg
from gateway.worker.metadata import EnvelopeError, is_tensor

BYTES = (bytes, bytearray, memoryview)


def pcm_length(audio: Any) -> int:
    """The bytes of PCM16 that a piece of audio makes, found without converting it."""
    if isinstance(audio, BYTES):
        return memoryview(audio).nbytes
    return 0 if audio is None else 2 * int(_by_channel(audio).shape[1])


def to_pcm(audio: Any, skip_bytes: int) -> bytes:
    if isinstance(audio, BYTES):
        return bytes(memoryview(audio).cast("B")[skip_bytes:])
    channels = _to_array(_by_channel(audio)[:, skip_bytes // 2 :])
    if channels.dtype == np.int16:
        return bytes(channels.mean(axis=0).astype("<i2").tobytes())
    if channels.dtype.kind != "f":
        raise _unfit("audio", audio)
    try:
        return from_floats(channels.mean(axis=0, dtype=np.float32))
    except MediaError as error:
        raise EnvelopeError(str(error)) from error


def to_jpeg(image: Any) -> bytes:
    if isinstance(image, BYTES):
        return fit(EncodedPicture(bytes(image)), 0)
    if isinstance(image, Image.Image):
        return encode_jpeg(np.asarray(image.convert("RGB")))
    if not is_tensor(image):
        raise _unfit("image", image)
    pixels = _to_array(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise _unfit("image", image)
    if pixels.dtype.kind == "f":
        pixels = np.rint(np.nan_to_num(pixels) * 255)
    rgb = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    return encode_jpeg(rgb.clip(0, 255).astype(np.uint8))


def to_jpegs(video: Any) -> list[bytes]:
    if not is_tensor(video) and not isinstance(video, list | tuple):
        raise _unfit("video", video)
    batched = is_tensor(video) and len(video.shape) == 5 and len(video) == 1
    return [to_jpeg(frame) for frame in (video[0] if batched else video)]


def to_lists(action: Any) -> Any:
    if isinstance(action, list | tuple):
        return [to_lists(item) for item in action]
    if is_tensor(action):
        return _to_array(action).tolist()
    if not isinstance(action, int | float):
        raise _unfit("action", action)
    return action


def _by_channel(audio: Any) -> Any:
    """A view of shape (channels, samples)."""
    if not is_tensor(audio):
        raise _unfit("audio", audio)
    shape = tuple(audio.shape)
    if shape and not math.prod(shape):
        return audio.reshape(1, 0)
    match shape:
        case (_,) | (1, _) | (_, 1) | (1, 1, _):
            return audio.reshape(1, -1)
        case (2, _) | (1, 2, _):
            return audio.reshape(2, -1)
        case (_, 2):
            return audio.T
    raise _unfit("audio", audio)


def _to_array(tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # NumPy has no bfloat16.
        return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy())
    return np.asarray(tensor)


def _unfit(what: str, value: Any) -> EnvelopeError:
    detail = f" of shape {tuple(value.shape)} and type {value.dtype}" if is_tensor(value) else ""
    return EnvelopeError(f"cannot take a {type(value).__name__}{detail} as {what}")
