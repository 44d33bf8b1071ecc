"""Which unit an answer belongs to, when the server does not say. On a stepped clock."""

from duplex import Unit
from gateway.links.websocket.unit_tracker import MAX_OVERDUE, OVERDUE_S, UnitTracker


def send(tracker, index, now, **fields):
    tracker.sent(Unit(index, 16_000 * index, b"", **fields), now)


def finished(tracker):
    return [done.index for done in tracker.finished]


def timed_tracker():
    """Unit 0 has taken 0.2 s."""
    send(tracker := UnitTracker(), 0, 0)
    tracker.answered(0.2, listened=True)
    return tracker


def test_a_unit_that_waits_behind_another_is_not_taken_for_unanswered():
    tracker = UnitTracker()
    send(tracker, 0, 0)
    for index in range(7):
        send(tracker, index + 1, 4 * index)
        tracker.expire(now := 4 * (index + 1))
        assert tracker.speaker(now).index == index
        tracker.answered(now, listened=False)
    assert [(done.index, done.worker_s) for done in tracker.finished] == [(index, 4) for index in range(7)]
    assert tracker.finished[-1].waited_s == 4


def test_a_few_units_with_no_answer_flow_on_but_a_silent_server_stays_behind():
    tracker = timed_tracker()
    for index in range(1, 10):
        send(tracker, index, index)
    tracker.expire(1 + OVERDUE_S - 0.1)
    assert finished(tracker) == [0]
    tracker.expire(1000)
    assert finished(tracker) == list(range(1 + MAX_OVERDUE)) and tracker.due_at is None
    assert tracker.finished[1].worker_s is None


def test_after_a_forced_listen_units_take_as_long_as_listening_did_until_speech_comes():
    tracker = timed_tracker()
    tracker.listens_hidden = True
    send(tracker, 1, 1, force_listen=True, epoch=1)
    send(tracker, 2, 2, epoch=1)
    tracker.expire(2.21)
    assert finished(tracker) == [0, 1, 2]
    send(tracker, 3, 3, epoch=1)
    assert tracker.speaker(3.15).index == 3
    tracker.answered(3.15, listened=False)
    send(tracker, 4, 4, epoch=1)
    tracker.expire(5)
    assert finished(tracker) == [0, 1, 2, 3]  # A unit in mid-speech is waited for.


def test_speech_for_a_unit_from_before_the_interrupt_keeps_its_old_epoch():
    tracker = timed_tracker()
    tracker.listens_hidden = True
    send(tracker, 1, 1)
    send(tracker, 2, 2, force_listen=True, epoch=1)
    assert tracker.speaker(2.5).epoch == 0
    tracker.answered(2.5, listened=False)
    tracker.expire(3)
    assert finished(tracker) == [0, 1, 2] and tracker.speaker(3) is None


def test_naming_a_unit_finishes_all_before_it():
    tracker = UnitTracker()
    for index in range(3):
        send(tracker, index, index)
    assert tracker.named(2).index == 2 and finished(tracker) == [0, 1] and tracker.named(0) is None
