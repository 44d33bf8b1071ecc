"""A turn's record in each place that it reaches. Traces go through the SDK's real OTLP exporter."""

import logging
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.responses import Response
from starlette.routing import Route

from gateway.recording.reader import read_recording
from gateway.reporting.traces import CAPTURES_WORDS
from tests.support.backends import as_backend
from tests.support.clients import client, spoken_turn
from tests.support.models import Answerer
from tests.support.servers import gateway_for
from tests.support.stand_ins import StandIn


class Collector(StandIn):
    URL = "http://127.0.0.1:{}"

    def routes(self):
        return [Route("/v1/traces", self.take, methods=["POST"])]

    async def take(self, request):
        self.units += ExportTraceServiceRequest.FromString(await request.body()).resource_spans
        return Response(media_type="application/x-protobuf")


class Stalling(Answerer):
    def respond(self, prompt):
        time.sleep(0.5)
        yield from super().respond(prompt)


@pytest.mark.parametrize("wants_words", [False, True])
async def test_a_stalled_model_shows_in_the_log_the_side_channel_the_recording_and_the_trace(
    tmp_path, monkeypatch, caplog, wants_words
):
    caplog.set_level(logging.INFO, "gateway")
    async with Collector().running() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv(CAPTURES_WORDS, str(wants_words))
        async with (
            gateway_for(Stalling(), record=tmp_path) as server,
            client(server) as call,
            as_backend(server, "", call) as backend,
        ):
            await call.configure(turn_detection=None)
            await spoken_turn(call)
            told = await backend.next("gateway.turn")
            await call.finish()
    (logged,) = (record.fields for record in caplog.records if record.message == "turn")
    (recorded,) = (
        e.fields for _, e in read_recording(next(tmp_path.iterdir())) if getattr(e, "kind", "") == "turn"
    )
    assert logged == recorded and logged.items() < told.items() and not call.all("gateway.turn")
    assert told["stages_ms"]["model"] + told["stages_ms"]["transcription"] >= 500
    turn, whole = (span for each in collector.units for scope in each.scope_spans for span in scope.spans)
    assert (turn.name, whole.name, turn.parent_span_id) == ("turn", "call", whole.span_id)
    assert (turn.end_time_unix_nano - turn.start_time_unix_nano) / 1e6 == pytest.approx(
        told["total_ms"], abs=1
    )
    assert ("a question" in str(collector.units)) == wants_words and "sentence" not in str(collector.units)
