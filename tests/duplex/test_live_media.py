"""RTP timelines and paced playout, on a stepped clock."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from duplex.rtp.pacer import Pacer
from duplex.rtp.timeline import AudioTimeline, RtpClock
from tests.support.media import level, noise, pieces, samples, silence

RATE = 16_000


def timeline():
    return AudioTimeline(
        RATE, SimpleNamespace(decode=bytes, conceal=lambda samples, _: bytes(2 * samples)), now=0
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_flash_and_a_beep_share_a_unit_after_a_minute_of_loss_jitter_and_a_mute(seed):
    chance, audio, video, heard = random.Random(seed), timeline(), RtpClock(90_000), b""
    arrivals = [(tick / 4, "idle", 0) for tick in range(250)]
    for packet in range(62 * 50):
        if packet == 3025 or (chance.random() > 0.02 and not 1000 <= packet < 1150):
            arrivals.append((packet / 50 + 0.02 + chance.uniform(0, 0.04), "audio", packet))
    arrivals += [(frame / 10 + 0.05 + chance.uniform(0, 0.1), "video", frame) for frame in range(620)]
    for now, kind, number in sorted(arrivals):
        if kind == "audio":  # Both clocks wrap during the call.
            heard += audio.add(
                (2**32 - 5000 + 320 * number) % 2**32, level(9000 if number == 3025 else 1, 0.02), now
            )
        elif kind == "idle":
            heard += audio.idle(now)
        else:
            at_s = audio.seconds_at(
                video.captured_at(video.unwrap((2**32 - 77 + 9000 * number) % 2**32), now)
            )
            if number == 605:
                flash_s = at_s
    beep_s = np.argmax(samples(heard) == 9000) / RATE
    assert beep_s == pytest.approx(60.5, abs=0.05) and flash_s == pytest.approx(beep_s, abs=0.07)


def test_delay_is_gone_soon_after_a_loss_and_no_good_packet_is_dropped():
    audio = timeline()
    given = [audio.add(320 * n, level(n + 1, 0.02), n / 50) for n in range(50) if n != 10]
    assert b"".join(given) == b"".join(level(0 if n == 10 else n + 1, 0.02) for n in range(50))
    assert {len(pcm) for pcm in given[:10] + given[15:]} == {640}


def test_swapped_and_repeated_packets_come_out_once_and_in_order():
    audio = timeline()
    assert b"".join(audio.add(320 * n, level(n, 0.02), 0.01) for n in (0, 2, 1, 1, 3)) == b"".join(
        level(n, 0.02) for n in range(4)
    )


def test_speech_held_up_by_a_stall_is_not_dropped():
    audio = timeline()
    heard = audio.add(0, level(1, 0.02), 0) + audio.idle(1)
    heard += b"".join(audio.add(320 * n, level(1, 0.02), 1.0) for n in range(1, 50))
    assert samples(heard).sum() == RATE


def test_a_wild_timestamp_makes_no_hours_of_silence():
    audio = timeline()
    assert audio.add(0, level(1, 0.02), 0) + audio.add(2**30, level(2, 0.02), 0.02) == level(1, 0.02) + level(
        2, 0.02
    )


def played(pacer, arrivals, seconds):
    packets, arrivals = [], list(arrivals)
    for tick in range(50 * seconds):
        while arrivals and arrivals[0][0] <= tick / 50:
            _, pcm, last = arrivals.pop(0)
            pacer.add("reply", pcm, tick / 50)
            if last:
                pacer.end("reply")
        packets.append(pacer.take(tick / 50))
    return packets


@pytest.mark.parametrize("seed", range(10))
def test_the_cushion_adapts_to_a_worker_that_takes_most_of_each_second(seed):
    chance, pacer = random.Random(seed), Pacer(RATE, 320)
    packets = played(
        pacer, [(k + 1 + chance.uniform(0.7, 1.1), level(k + 1), k == 119) for k in range(120)], 125
    )
    assert b"".join(packet.pcm for packet in packets if packet) == b"".join(level(k + 1) for k in range(120))
    assert pacer.underruns <= 3 and pacer.cushion_s < 0.6


def test_the_next_reply_starts_with_the_cushion_that_was_learnt():
    pacer = Pacer(RATE, 320)
    bumpy = [(0, level(1), False), (1.3, level(1), True)]
    played(pacer, bumpy, 3)
    played(pacer, bumpy, 3)
    assert pacer.underruns == 1


def test_the_tail_of_a_reply_plays_out():
    packets = [packet for packet in played(Pacer(RATE, 320), [(0, noise(1.01), True)], 2) if packet]
    assert [packet.pcm for packet in packets] == pieces(noise(1.01) + silence(0.01), 640)
    assert [packet.last for packet in packets] == [False] * 50 + [True] and packets[-1].played_s == 1


def test_clearing_silences_the_next_packet():
    pacer = Pacer(RATE, 320)
    assert played(pacer, [(0, noise(8), True)], 2)[-1]
    pacer.clear()
    assert pacer.take(2) is None and not pacer.busy
