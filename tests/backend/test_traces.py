"""A turn's record in each place that it reaches. Traces go through the SDK's real OTLP exporter."""

import logging
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.responses import Response
from starlette.routing import Route

from gateway.recording.reader import read_recording
from gateway.reporting.traces import CAPTURES_WORDS
from tests.server.test_monitoring import Answering
from tests.support.backends import as_backend
from tests.support.clients import client, run_tools, spoken_turn
from tests.support.media import silence, tone
from tests.support.models import WEATHER, Agent, Answerer
from tests.support.servers import gateway_for
from tests.support.stand_ins import StandIn


class Collector(StandIn):
    URL = "http://127.0.0.1:{}"

    def routes(self):
        return [Route("/v1/traces", self.take, methods=["POST"])]

    async def take(self, request):
        self.units += ExportTraceServiceRequest.FromString(await request.body()).resource_spans
        return Response(media_type="application/x-protobuf")


def spans_of(collector):
    return {span.name: span for each in collector.units for scope in each.scope_spans for span in scope.spans}


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


async def test_a_duplex_models_turns_and_a_tool_call_have_their_spans(monkeypatch):
    async with Collector().running() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        async with gateway_for(Answering()) as server, client(server) as call:
            await call.configure()
            await call.append(silence(0.4) + tone(0.4) + silence(0.4), 2560, real_time=True)
            await call.finish()
        assert spans_of(collector).keys() == {"call", "turn", "generate_content model"}
        async with gateway_for(Agent(reply_s=1)) as server, client(server) as call:
            await call.configure(tools=[WEATHER])
            await call.type("Is it raining in Paris?")
            (asked,), _ = await run_tools(call, "sunny")
    assert (
        attributes(spans_of(collector)["execute_tool get_weather"])["gen_ai.tool.call.id"] == asked["call_id"]
    )
    assert "Paris" not in str(collector.units) and "sunny" not in str(collector.units)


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
    spans = spans_of(collector)
    turn, whole, reply = spans["turn"], spans["call"], spans["generate_content answerer"]
    assert (
        attributes(reply)["gen_ai.response.id"]
        == attributes(turn)["gen_ai.response.id"]
        == told["response_id"]
    )
    assert attributes(reply)["gen_ai.usage.output_tokens"] > 0 and reply.kind == reply.SPAN_KIND_CLIENT
    assert (turn.name, whole.name, turn.parent_span_id) == ("turn", "call", whole.span_id)
    assert (turn.end_time_unix_nano - turn.start_time_unix_nano) / 1e6 == pytest.approx(
        told["total_ms"], abs=1
    )
    assert ("a question" in str(collector.units)) == wants_words and "sentence" not in str(collector.units)
