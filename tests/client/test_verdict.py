"""When several things are wrong, the verdict names the largest."""

from duplex_codecs.pcm import AudioFormat
from gateway.client.loadtest.meter import Meter
from gateway.client.loadtest.report import ALWAYS, make_report
from gateway.client.loadtest.tally import Tally
from gateway.models.echo import Echo
from tests.client.test_loadtest import replay
from tests.support.servers import gateway_for


def judged(events=(), late=0, **seconds):
    """Of one session with ten units, each of which spent these seconds."""
    tally = Tally()
    tally.started = tally.completed = 1
    tally.counts.update(units=10, late_units=late)
    for stage, taken in ({"gateway": 0.005, "worker": 0.001} | seconds).items():
        for _ in range(10):
            tally.time(stage, taken, 0)
    meter = Meter(tally, AudioFormat("pcm16", 16_000), 1, False)
    for now, event in events:
        meter.received(event, now)
    return make_report(tally, 1, ALWAYS, {}, False)


async def test_callers_who_were_served_in_turn_were_not_all_held():
    async with gateway_for(Echo(), slots=1) as server:
        report = await replay(server, "--sessions", 3, "--duration", 1)
    assert report["verdict"].startswith(
        "Passed, with queueing: 2 of 3 sessions had to wait for a slot, for up to"
    )
    assert "the queue" in report["verdict"] and report["status"] == 0


def test_a_slow_worker_comes_before_the_tests_own_small_lag_but_not_before_a_large_one():
    slow = judged(late=10, worker=1.5, queue=2, gateway=0.12, own_lag=0.12)["verdict"]
    assert slow.index("went to the worker") < slow.index("load test itself")
    assert judged(late=10, gateway=1.5, own_lag=1.4)["verdict"].startswith(
        "Failed: the time went to the load"
    )


def test_a_lost_worker_is_named_and_not_the_queue_behind_it():
    events = [(1, {"type": "gateway.warning", "code": "worker_lost"}), (5, {"type": "gateway.worker_back"})]
    assert judged(events, late=4, queue=1)["verdict"].endswith("and 1 session waited 4 s for another.")


def test_a_turn_based_models_time_is_in_its_replies_and_refused_ones_fail_the_run():
    report = judged(
        [
            (1, {"type": "response.created"}),
            (2, {"type": "error", "error": {"code": "conversation_already_has_active_response"}}),
            (2.5, {"type": "response.output_audio.delta", "delta": "AAAA"}),
        ]
    )
    assert (
        report["broken"] == ["failed_replies is 1, over 0", "errors is 1, over 0"]
        and "the model's replies" in report["verdict"]
    )
