"""The main job: a video call at real speed. LONG_CALL_S=600 makes it ten minutes long.

Each half minute has three questions, and the answer to the second is interrupted. The microphone's pitch
rises steadily, so the pitch of a unit tells which second it holds.
"""

import os

import numpy as np

CYCLE_S = 30
CYCLES = int(os.environ.get("LONG_CALL_S", CYCLE_S)) // CYCLE_S
LEAD_S = 4
SECONDS = LEAD_S + CYCLES * CYCLE_S
QUESTIONS_AT_S = (1, 11, 19)
JITTER_S = 0.15
REPLY_S = 5.6
WORDS = 6
HZ_PER_S = 10
ANSWERS = range(3 * CYCLES)
PEER_OPTIONS = {"unit_s": 0.3, "reply": REPLY_S}


def is_interrupted(answer):
    return answer % 3 == 1


def pitch(answer):
    return 400 + 200 * (answer % 10)


def microphone(rate, seconds=SECONDS):
    time_s = np.arange(seconds * rate) / rate
    asks = np.isin((time_s - LEAD_S) % CYCLE_S // 1, QUESTIONS_AT_S) & (time_s > LEAD_S) & (time_s < SECONDS)
    wave = np.sin(2 * np.pi * (300 + HZ_PER_S * time_s / 2) * time_s)
    return (wave * np.where(asks, 9000, 500)).astype("<i2").tobytes()


def check_every_second_came_once(units):
    faulty = {k: unit for k, unit in enumerate(units) if unit["inserted"] or len(unit["frames"]) != 2}
    assert not faulty, faulty
    assert sum(unit["force_listen"] for unit in units) == CYCLES
    offsets = np.array([unit["hz"] - HZ_PER_S * second for second, unit in enumerate(units)])
    # A question that fills only part of a unit pulls its pitch to that part.
    assert np.abs(offsets - np.median(offsets)).max() < 0.7 * HZ_PER_S, offsets
    assert abs(np.median(offsets[:9]) - np.median(offsets[-9:])) < 0.4 * HZ_PER_S, offsets
