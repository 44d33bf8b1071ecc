import pytest

from duplex import Capabilities, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done
from tests.support.media import level, silence
from tests.support.stepped import Stepped


def live_call(unit_s, seconds):
    """A real-time client with a camera, and a worker that takes `unit_s(unit)` per unit."""
    call, answered, busy_until = Stepped(), 0, None
    for tenth in range(10 * seconds):
        call(ev.Frame(tenth), at=tenth / 10)
        call(ev.Audio(level(tenth // 10, 0.1)))
        call(ev.Tick())
        if busy_until is not None and call.now >= busy_until - 1e-6:
            call(Done(answered))
            answered, busy_until = answered + 1, None
        if busy_until is None and answered < len(units := call.all(Slice)):
            busy_until = call.now + unit_s(units[answered])
    return call


def test_a_worker_that_just_keeps_up_loses_nothing():
    call = live_call(lambda unit: 0.7 + 0.2 * (unit.index % 3), 60)
    assert {unit.image_count for unit in call.all(Slice)} == {2} and not call.all(fx.Notice)
    assert 0 < sum(report.late for report in call.all(fx.UnitReport)) < 60


def test_a_slow_worker_loses_composites_then_frames_then_the_call_but_never_audio():
    call = live_call(lambda _: 1.3, 150)
    counts = [unit.image_count for unit in call.all(Slice)]
    assert counts == sorted(counts, reverse=True) and set(counts) == {2, 1, 0}
    assert [unit.pcm for unit in call.all(Slice)] == [level(k) for k in range(len(counts))]
    assert call.codes(fx.Notice) == ["overload", "overload"] and call.codes() == ["worker_overloaded"]
    assert sum(report.shed_frames for report in call.all(fx.UnitReport)) > 0


def test_shedding_lets_a_worker_catch_up():
    call = live_call(lambda unit: 0.2 + 0.5 * unit.image_count - 0.3 * (unit.image_count < 2), 120)
    assert "overload_over" in call.codes(fx.Notice) and not call.codes()
    assert all(unit.base is not None for unit in call.all(Slice))


def test_a_fast_client_is_slowed_and_nothing_is_shed():
    call, answered = Stepped(), 0
    for second in range(100):
        while call.session.saturated(call.now):
            call(Done(answered), at=call.now + 0.9)
            answered += 1
        call(ev.Frame(second))
        call(ev.Audio(silence(1)))
    assert answered > 90 and not call.all(fx.Notice)
    assert all(unit.base == unit.index for unit in call.all(Slice))


def test_a_burst_after_a_long_pause_is_no_overload():
    call = Stepped()
    call.stream(silence(1))
    call.now = 200
    call(ev.Frame("picture"))
    call(ev.Audio(silence(20)))
    call(ev.Tick())
    call.acknowledge()
    assert len(call.all(Slice)) == 21 and not call.all(fx.Notice | fx.Problem)


def test_reports_give_tokens_per_unit_and_time_left():
    call = Stepped(Capabilities(context_tokens=1450))
    for tenth in range(10):
        call(ev.Frame(tenth))
        call.stream(silence(0.1))
    (report,) = call.all(fx.UnitReport)
    assert (report.tokens, report.context_left_s) == (13 + 2 * 66, 9)


@pytest.mark.parametrize("step_ms", [80, 1000])
def test_an_earlier_burst_hides_no_lag(step_ms):
    def lagging(burst_s):
        call = Stepped(Capabilities(step_ms=step_ms))
        call(ev.Audio(silence(burst_s)))
        call.stream(silence(2))
        for _ in range(50):
            call(ev.Audio(silence(0.1)), at=call.now + 0.1)
        call.acknowledge()
        late = sum(report.late for report in call.all(fx.UnitReport))
        call(ev.Tick())  # A live model skips what any other would answer late.
        return call.codes(fx.Notice), late + round(sum(each.skipped_s for each in call.all(fx.Notice)))

    assert lagging(6) == lagging(0) and lagging(0)[0][0] == "overload" and lagging(0)[1] >= 3
