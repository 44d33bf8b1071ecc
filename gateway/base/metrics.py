"""What `/metrics` shows. No label takes a value that a client chooses."""

import asyncio
import os
import time
from collections.abc import Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

# prometheus_client's own switch: processes that share this folder are added up.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
LAG_CHECK_S = 0.25
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"duplex_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"duplex_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self.calls = Gauge(
            "duplex_calls", "Calls that have a slot.", registry=registry, multiprocess_mode="livesum"
        )
        self.calls_ended = counter("calls_ended", "Calls that have ended.", "reason")
        self.units = counter("units", "Units that a worker has answered.")
        self.late_units = counter("late_units", "Units answered over a second after they were due.")
        self.skipped_seconds = counter("skipped_seconds", "Audio that a live model skipped to catch up.")
        self.shed_frames = counter("shed_frames", "Frames dropped because a worker was behind.")
        self.underruns = counter("underruns", "Gaps inside a reply because its speech came late.")
        self.warnings = counter("warnings", "Warnings sent to clients, such as worker_lost.", "code")
        self.bytes = counter("transfer_bytes", "Bytes of media and events.", "transfer")
        self.tenant_calls = Gauge(
            "duplex_tenant_calls",
            "A tenant's calls that have a slot.",
            ["tenant"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.tenant_slot_seconds = counter(
            "tenant_slot_seconds", "Time with a slot, of ended calls.", "tenant"
        )
        self.webhooks_lost = counter("webhooks_lost", "Webhooks that were given up.", "tenant")
        self.worker_calls = Gauge(
            "duplex_worker_calls",
            "Calls on a worker.",
            ["worker"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.worker_step = cache(
            histogram("worker_step", "A worker's slowest step in each second of a call.", "worker").labels
        )
        self.worker_reply = histogram(
            "worker_reply", "From the end of a turn to its answer's audio.", "worker"
        )
        self.worker_late_units = counter("worker_late_units", "A worker's late units.", "worker")
        self.worker_failures = counter("worker_failures", "Calls and replies that a worker failed.", "worker")
        self.stage = cache(histogram("unit_stage", "A unit's time in each stage.", "stage").labels)
        self._loop_lag = histogram("event_loop_lag", "How late the event loop wakes.")

    async def watch_loop(self) -> None:
        while True:
            due = time.monotonic() + LAG_CHECK_S
            await asyncio.sleep(LAG_CHECK_S)
            self._loop_lag.observe(max(0.0, time.monotonic() - due))

    def render(
        self,
        groups: Mapping[str, Mapping[str, int]],
        tenant: str = "",
        workers: Mapping[str, tuple[bool, bool]] = {},
    ) -> bytes:
        """`groups` has the counts of each model, over the whole store. A tenant gets only its own figures."""
        now = CollectorRegistry()
        for name, field, meaning in (
            ("duplex_slots", "slots", "Slots of healthy workers."),
            ("duplex_slots_busy", "busy", "Slots that a call holds."),
            ("duplex_waiting_calls", "waiting", "Callers in the queue."),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=["model"])
            for model, group in (groups or {"": {}}).items():
                gauge.add_metric([model or "default"], group.get(field, 0))
            now.register(_Fixed([gauge]))
        for at, (name, meaning) in enumerate(
            (("up", "passes its health check"), ("draining", "is being drained"))
        ):
            gauge = GaugeMetricFamily(
                f"duplex_worker_{name}", f"Whether a worker {meaning}.", labels=["worker"]
            )
            for worker, state in workers.items():
                gauge.add_metric([worker], state[at])
            now.register(_Fixed([gauge]))
        for worker in workers:  # Whoever waits for an idle worker's calls to reach 0 needs the series.
            self.worker_calls.labels(worker)
        now.register(MultiProcessCollector(None) if SHARED_FOLDER in os.environ else self._registry)  # type: ignore[no-untyped-call]
        if not tenant:
            return generate_latest(now)
        families = list(now.collect())
        for family in families:
            family.samples = [sample for sample in family.samples if sample.labels.get("tenant") == tenant]
        return generate_latest(_Fixed([family for family in families if family.samples]))


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
