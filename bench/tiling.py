"""One unit's composite from four base64 JPEGs, beside vllm-omni's own tiler."""

import base64
import math
import time

import numpy as np
import pybase64
import simplejpeg
from PIL import Image

from bench.media import jpeg
from duplex_codecs import EncodedPicture, composite
from duplex_codecs.tiler import SEAM
from tests.support.media import encoded, opened
from tests.support.vllm_omni import vllm_omni

BUDGET = 448 * 448
CELL = 298, 167  # What the page makes of 720p for that budget.


def psnr(one, other):
    return 10 * math.log10(255**2 / np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2))


def at_model_size(canvas, full, seam=None):
    """The four cells without their seams, reduced to the area that the model reads."""
    seam = seam or max(1, round(SEAM * canvas.width / full.width))
    width, height = ((side - seam) // 2 for side in canvas.size)
    size = [round(side / 2 * math.sqrt(BUDGET / math.prod(full.size))) for side in full.size]
    corners = [(x, y) for y in (0, canvas.height - height) for x in (0, canvas.width - width)]
    return np.stack(
        [
            canvas.crop((x, y, x + width, y + height)).resize(size, Image.Resampling.BICUBIC)
            for x, y in corners
        ]
    )


def ours(frames, budget):
    return composite([EncodedPicture(pybase64.b64decode(frame)) for frame in frames], budget)


def least_decoding(frames):
    """An eighth of the size, in grey: no tiler can do less."""
    return [simplejpeg.decode_jpeg(pybase64.b64decode(frame), "GRAY", min_width=1) for frame in frames]


def cpu_ms(job, *arguments):
    started = time.process_time()
    job(*arguments)
    return 1000 * (time.process_time() - started)


def from_the_pages_frames(reference):
    frames = [base64.b64encode(jpeg("720p", step / 20)).decode() for step in range(4)]
    shrunk = [opened(base64.b64decode(frame)).resize(CELL, Image.Resampling.BICUBIC) for frame in frames]
    cells = [base64.b64encode(encoded(cell, quality=80)).decode() for cell in shrunk]
    rounds = [[cpu_ms(reference.concat_frames_b64, frames), cpu_ms(ours, cells, BUDGET)] for _ in range(100)]
    theirs, mine = np.median(rounds, axis=0)
    full = reference.concat_frames(frames)
    result, lossless = (
        at_model_size(canvas, full, SEAM)
        for canvas in (opened(ours(cells, BUDGET)), reference.concat_frames(cells))
    )
    print(
        f"the page's cells: {mine:.1f} ms against {theirs:.1f} ms from 720p, {theirs / mine:.1f}x; "
        f"{psnr(result, at_model_size(full, full)):.1f} dB against that canvas, "
        f"{psnr(result, lossless):.1f} dB against theirs of the same cells"
    )


async def tiling():
    reference = vllm_omni("experimental.fullduplex.video_stacking")
    from_the_pages_frames(reference)
    for name in ("480p", "720p"):
        frames = [base64.b64encode(jpeg(name, step / 20)).decode() for step in range(4)]
        full = reference.concat_frames(frames)
        rounds = [
            [
                cpu_ms(reference.concat_frames_b64, frames),
                cpu_ms(ours, frames, BUDGET),
                cpu_ms(ours, frames, 0),
            ]
            for _ in range(100)
        ]
        theirs, bounded, same = np.median(rounds, axis=0)
        floor = np.median([cpu_ms(least_decoding, frames) for _ in range(100)])
        quality = psnr(at_model_size(opened(ours(frames, BUDGET)), full), at_model_size(full, full))
        print(
            f"{name}: theirs {theirs:.1f} ms; floor {floor:.1f} ms; "
            f"ours {bounded:.1f} ms, {theirs / bounded:.1f}x, "
            f"{quality:.1f} dB at model size"
        )
        print(
            f"  at full size {same:.1f} ms, {theirs / same:.1f}x, "
            f"{psnr(opened(ours(frames, 0)), full):.1f} dB"
        )
