"""Whether the built-in model reports a cat that shows for 0.4 s in a moving scene, and nothing else."""

import asyncio
import random
import time

from PIL import Image

from bench import media
from bench.turns import serving
from gateway.base.tasks import in_background
from tests.support.clients import client
from tests.support.media import encoded, silence

GLIMPSES = 20
GLIMPSE_S = 0.4
QUIET_S = 300


def scene(time_s, cat=None):
    picture = media.frame("480p", round(time_s / media.LOOP_S % 1, 2)).copy()
    if cat:
        picture.paste(cat, (95, 90))
    return encoded(picture, quality=70)


async def film(call, seconds, cat_at_s=None):
    cat, started = Image.open(media.photograph("chelsea.png")), time.monotonic()
    for step in range(round(5 * seconds)):
        is_shown = cat_at_s is not None and 0 <= step / 5 - cat_at_s < GLIMPSE_S
        await call.frame(scene(step / 5, cat if is_shown else None))
        await asyncio.sleep(started + (step + 1) / 5 - time.monotonic())
        await call.append(silence(0.2))


async def reports(server, seconds, cat_at_s=None):
    """How often it speaks up, and the late units. After each report it is asked again."""
    async with client(server) as call:

        async def keep_asking():
            while True:
                await call.type("Tell me when you see a cat")
                await call.next("response.done")
                await call.next("response.done", timeout_s=seconds + 60)
                if cat_at_s is not None:
                    await call.rest()

        await call.configure(output_modalities=["text"], gateway={"unit_reports": "timings"})
        async with in_background(keep_asking()):
            await film(call, seconds, cat_at_s)
    said = [event["text"] for event in call.all("response.output_text.done")]
    return said.count("I see a cat."), sum(unit["late"] for unit in call.all("gateway.unit"))


async def watching():
    for stack_frames in (5, 1):
        chance = random.Random(1)
        with serving("cascade", "--stack-frames", stack_frames) as server:
            found = [(await reports(server, 7.2, chance.uniform(1, 2)))[0] for _ in range(GLIMPSES)]
            print(f"--stack-frames {stack_frames}: {sum(found)} of {GLIMPSES} glimpses reported")
            if stack_frames > 1:
                print(
                    "{} false alarms and {} late units".format(*await reports(server, QUIET_S)),
                    f"in {QUIET_S} s",
                )
