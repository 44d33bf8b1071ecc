import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from duplex import Capabilities, Model
from tests.support.clients import client
from tests.support.media import level, shape, tone
from tests.support.servers import command, until


class Staged(Model):
    capabilities = Capabilities(duplex=False, features=frozenset({"text_input"}))

    def respond(self, prompt):
        for step in (1, 2):
            metadata = {"stages": {"language_model": step / 4}, "usage": {"output_tokens": 5 * step}}
            yield {"payload": {"audio": tone(1, 24_000)}, "metadata": metadata}


async def test_metrics_and_the_summary_account_for_a_call(tmp_path):
    with command(
        tmp_path, "serve", "--worker", "tests.calls.test_observability:Staged", "--log-format", "json"
    ) as server:

        def scrape():
            families = text_string_to_metric_families(httpx.get(f"{server.http}/metrics").text)
            return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

        async with client(server, "/v1/realtime?model=anything") as call:
            await call.configure(turn_detection=None)
            await call.frame(shape("red"))
            await call.append(level(1, 3))
            for _ in range(2):
                await call.type("Hi")
                await call.next("response.done")
            async with client(server, first="session.queued"):
                await until(lambda: scrape()["duplex_waiting_calls", "default"] == 1)
                assert (scrape()["duplex_calls",], scrape()["duplex_slots_busy", "default"]) == (1, 1)
            await call.finish()
        await until(lambda: ("duplex_calls_ended_total", "client_closed") in scrape())
        metrics = scrape()
    assert [
        metrics["duplex_unit_stage_seconds_count", stage] for stage in ("queue", "tile", "link", "worker")
    ] == [3] * 4
    assert metrics["duplex_event_loop_lag_seconds_count",] and "anything" not in str(metrics)
    lines = map(json.loads, server.log.read_text().splitlines())
    *_, summary = (line for line in lines if line.get("call") == call.events[0]["session"]["id"])
    assert (summary["units"], summary["tokens"], summary["tokens_per_s"]) == (3, 20, 20)
    assert summary["worker_stages_ms"] == {"language_model": 1000} and summary["stages_ms"]["tile"] > 0
    assert (
        summary["transfer_bytes"]["from_worker"]
        == 4 * 48_000
        == metrics["duplex_transfer_bytes_total", "from_worker"]
    )
