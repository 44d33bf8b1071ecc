"""The alert rules and the dashboard, judged by Prometheus itself."""

import asyncio
import json
import math
import subprocess

import httpx
import pytest

from duplex import Capabilities, Model
from gateway.base.tasks import in_background
from tests.support.clients import client
from tests.support.media import silence, tone
from tests.support.servers import ROOT, free_port, gateway_for
from tests.support.stores import wait_for_port

RULES = ROOT / "deploy/alerts.yml"
LATE = {"duplex_worker_step_seconds_count": "0+60x20"}
# For each alert: a healthy system's series, with a value a minute, and the one that changes when it is ill.
CASES = {
    "DuplexNoWorker": ({"duplex_waiting_calls": "1x20", "duplex_slots": "1x20"}, {"duplex_slots": "0x20"}),
    "DuplexQueue": (
        {"duplex_waiting_calls": "0x15 1x5", "duplex_slots": "1x20"},
        {"duplex_waiting_calls": "1x20"},
    ),
    "DuplexWorkerDown": (
        {"duplex_worker_up": "0x20", "duplex_worker_draining": "1x20"},
        {"duplex_worker_draining": "0x20"},
    ),
    "DuplexWorkerLate": (
        LATE | {"duplex_worker_late_units_total": "0+1x20"},
        {"duplex_worker_late_units_total": "0+6x20"},
    ),
    "DuplexWorkerFailing": (
        {"duplex_worker_failures_total": "0x15 1x5"},
        {"duplex_worker_failures_total": "0+1x20"},
    ),
    "DuplexGatewayOverloaded": (
        {f'duplex_event_loop_lag_seconds_bucket{{le="{le}"}}': "0+100x20" for le in ("0.01", "0.5", "+Inf")},
        {'duplex_event_loop_lag_seconds_bucket{le="0.01"}': "0+90x20"},
    ),
    "DuplexWebhooksLost": ({}, {"duplex_webhooks_lost_total": "_x15 1x5"}),
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    assert RULES.read_text().count("- alert:") == len(CASES)
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * fires,
                }
            ],
        }
        for alert, (healthy, ill) in CASES.items()
        for fires, series in enumerate((healthy, healthy | ill))
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    result = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


class Answering(Model):
    """Duplex: it answers each sound once that is over."""

    capabilities = Capabilities(step_ms=80, slots=8)
    was_loud = False

    def listen(self, unit):
        was_loud, self.was_loud = self.was_loud, unit.audio.max() > 0.1
        if was_loud and not self.was_loud:
            yield {"audio": tone(0.2, 24_000), "end_of_turn": True}


@pytest.fixture
def prometheus(tmp_path):
    port, processes = free_port(), []

    def start(server):
        job = {
            "job_name": "gateway",
            "static_configs": [{"targets": [server.address]}],
            "authorization": {"credentials": "k"},
        }
        every = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        (tmp_path / "config").write_text(
            json.dumps({"global": every, "rule_files": [str(RULES)], "scrape_configs": [job]})
        )
        flags = (
            f"--config.file={tmp_path}/config",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        )
        processes.append(subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL))
        wait_for_port(port, 60)
        return f"http://127.0.0.1:{port}/api/v1/query"

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_every_query_of_the_dashboard_has_a_figure_on_a_loaded_gateway(prometheus):
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    queries = {
        target["expr"].replace("$__rate_interval", "20s") for panel in panels for target in panel["targets"]
    }
    queries.add("duplex:slots_wanted > 0")

    async def keep_calling():
        while True:
            async with client(server, "/v1/realtime?key=k") as call:
                await call.configure(instructions="It takes none, so this brings a warning.")
                await call.append(silence(0.4) + tone(0.4) + silence(1.6), 2560, real_time=True)
                await call.finish()

    async with gateway_for(Answering(), api_keys=["k"]) as server, httpx.AsyncClient() as http:
        url = await asyncio.to_thread(prometheus, server)
        async with in_background(*(keep_calling() for _ in range(3))):
            for _ in range(60):
                for query in list(queries):
                    answer = await http.get(url, params={"query": query})
                    series = answer.json()["data"]["result"] if answer.status_code != 503 else []
                    if any(math.isfinite(float(each["value"][1])) for each in series):
                        queries.remove(query)
                await asyncio.sleep(bool(queries))
        workers = (await http.get(url, params={"query": "duplex_worker_up"})).json()["data"]["result"]
    assert not queries and [each["metric"]["worker"] for each in workers] == [
        server.worker.url.removeprefix("ws://")
    ]
