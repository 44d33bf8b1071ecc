"""Speech that is sent only a short time ahead of playback, on a stepped clock."""

from duplex import effects as fx
from duplex.config import SessionConfig
from gateway.calls.paced import PacedSpeech
from tests.support.media import silence

REPLY = fx.ReplyRef("one")


def speaking(seconds):
    paced = PacedSpeech()
    paced.add(fx.Updated(SessionConfig(max_ahead_ms=500)), 0)
    sent = paced.add(fx.Speech(REPLY, silence(seconds), 16_000), 10)
    assert not paced.add(fx.ReplyEnded(REPLY, "completed", None, ""), 10)
    return paced, sent


def seconds_in(updates):
    return sum(len(update.pcm) for update in updates if isinstance(update, fx.Speech)) / 32_000


def test_it_follows_the_clock_and_waits_for_a_client_that_is_behind():
    paced, sent = speaking(10)
    for step in range(1, 21):
        sent += paced.release(10 + step / 10)
    assert 2.5 <= seconds_in(sent) <= 2.7
    paced.add(fx.PlaybackNoted(REPLY, 1000, truncated=False), 12)
    assert not paced.release(13) and seconds_in(paced.release(13.2)) == 0.2


def test_other_news_overtakes_it_and_an_interrupt_drops_the_rest():
    paced, _ = speaking(10)
    assert paced.add(fx.SpeechStarted("user", 0), 10) == [fx.SpeechStarted("user", 0)]
    ended, silenced = paced.add(fx.Silenced("one"), 10)
    assert (ended.status, silenced, paced.held_bytes) == ("cancelled", fx.Silenced("one"), 0)


def test_a_close_sends_all_that_is_left():
    paced, sent = speaking(10)
    sent += paced.add(fx.Ended("client_closed"), 10)
    assert seconds_in(sent) == 10 and sent[-1] == fx.Ended("client_closed")
