"""The table of end reasons, held against the source, the metrics and the manual."""

import re
from pathlib import Path
from typing import get_args

from duplex import effects as fx
from gateway.base.metrics import Metrics
from gateway.base.reasons import END_REASONS
from gateway.calls.stats import CallStats

ROOT = Path(__file__).parents[2]


def test_every_reason_in_the_source_is_in_the_table():
    source = "".join(
        path.read_text() for folder in ("duplex", "gateway") for path in (ROOT / folder).rglob("*.py")
    )
    ends = set(re.findall(r"""(?:(?:call|self)\.(?:end|_?fail|failed)|Failure)\(\s*"(\w+)\"""", source))
    ends -= set(get_args(fx.ReplyStatus))  # These end a reply.
    assert len(ends) > 15 and ends | set(re.findall(r'"(upstream_\w+)"', source)) <= set(END_REASONS)


def test_each_is_counted_under_its_own_name():
    metrics = Metrics()
    for reason in (*END_REASONS, "a model's own"):
        stats = CallStats(metrics)
        stats.observe(fx.Ended(reason))
        stats.close()
    counted = re.findall(r'calls_ended_total\{reason="(.*)"\} 1', metrics.render({}).decode())
    assert counted == [*END_REASONS, "other"]


def test_the_manual_lists_each_with_its_close_code():
    rows = re.findall(r"^\| `(\w+)` \| (10\d\d) \|", (ROOT / "docs/protocol.md").read_text(), re.M)
    assert rows == [(code, str(reason.close_code)) for code, reason in END_REASONS.items()]
