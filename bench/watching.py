"""Whether the built-in model reports a glimpse and a thing that is held still, and nothing else."""

import asyncio
import itertools
import random
import time
from functools import cache

from PIL import Image

from bench import media
from bench.turns import TUNING, serving
from gateway.base.tasks import in_background
from tests.support.clients import client
from tests.support.media import encoded, silence

if TUNING:
    THINGS, SCENES = {"a cat": "chelsea.png", "a cup": "coffee.png"}, ["motorcycle_left.png"]
else:
    SCENES = ["brick.png", "grass.png", "hubble_deep_field.jpg"]
    THINGS = {
        "an astronaut": "astronaut.png",
        "a rocket": "rocket.jpg",
        "a horse": "horse.png",
        "a man": "camera.png",
        "coins": "coins.png",
    }
WIDTH, HEIGHT = 640, 480
GLIMPSES = 8 if TUNING else 30
GLIMPSE_S, PATIENCE_S, STILL_S, QUIET_S = 0.4, 8, 20, 300


@cache
def photograph(name):
    return Image.open(media.photograph(name)).convert("RGB")


def panned(scene, time_s):
    photo = photograph(scene)
    width = 0.84 * photo.width
    left = (photo.width - width) * abs(1 - 2 * (time_s / media.LOOP_S % 1))
    return photo.resize((WIDTH, HEIGHT), box=(left, 0, left + width, width * HEIGHT / WIDTH))


def frame_at(time_s, scene, shown=None, at_s=0, place=None, is_still=False):
    image = panned(scene, 0 if is_still else time_s)
    if shown and (is_still or 0 <= time_s - at_s < GLIMPSE_S):
        image.paste(shown, place)
    return encoded(image, quality=70)


async def film(call, *filmed):
    started = time.monotonic()
    for step in itertools.count():
        await call.frame(frame_at(step / 5, *filmed))
        await asyncio.sleep(started + (step + 1) / 5 - time.monotonic())
        await call.append(silence(0.2))


async def reported_after_s(server, thing, seconds, *filmed):
    async with client(server) as call:
        await call.configure(output_modalities=["text"])
        await call.frame(frame_at(0, *filmed))
        await call.type(f"Tell me when you see {thing}")
        await call.next("response.done")
        started = time.monotonic()
        async with in_background(film(call, *filmed)):
            try:
                await call.next("response.done", timeout_s=seconds)
            except TimeoutError:
                return None
        return time.monotonic() - started


async def glimpses():
    chance, delays, missed = random.Random(1), [], []
    with serving() as server:
        for thing, scene in itertools.islice(itertools.cycle(itertools.product(THINGS, SCENES)), GLIMPSES):
            shown, at_s = photograph(THINGS[thing]).copy(), chance.uniform(1, 2)
            width = round(WIDTH * chance.uniform(1 / 3, 2 / 3))
            shown = shown.resize((width, round(width * shown.height / shown.width)))
            place = chance.randint(0, WIDTH - width), chance.randint(0, HEIGHT - shown.height)
            after_s = await reported_after_s(server, thing, at_s + PATIENCE_S, scene, shown, at_s, place)
            if after_s and after_s > at_s:
                delays.append(after_s - at_s)
            else:
                missed.append((thing, scene, width, "too early" if after_s else "never"))
    typical_s = sorted(delays)[len(delays) // 2]
    print(f"{len(delays)} of {GLIMPSES} glimpses reported, after {typical_s:.1f} s; missed: {missed}")


async def held_still():
    """The thing is there from the first frame that is searched, so no change points to it."""
    chance, delays, missed = random.Random(1), [], []
    scenes = SCENES if TUNING else [*SCENES, "motorcycle_right.png", "coffee.png"]
    with serving() as server:
        for thing, scene in itertools.product(THINGS, scenes):
            shown = photograph(THINGS[thing]).resize((WIDTH // 2, HEIGHT // 2))
            place = chance.randint(0, WIDTH // 2), chance.randint(0, HEIGHT // 2)
            after_s = await reported_after_s(server, thing, STILL_S, scene, shown, 0, place, True)
            delays.append(after_s) if after_s else missed.append((thing, scene))
    typical_s = sorted(delays)[len(delays) // 2]
    print(f"{len(delays)} reported, after {typical_s:.1f} s; {len(missed)} missed: {missed}")


async def false_reports():
    pairs = list(itertools.product(THINGS, SCENES))
    with serving() as server:
        found = [
            pair for pair in pairs if await reported_after_s(server, pair[0], QUIET_S / len(pairs), pair[1])
        ]
    print(f"{len(found)} false reports in {QUIET_S} s: {found}")
