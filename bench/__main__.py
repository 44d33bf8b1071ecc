"""Runs the benchmarks that are named, or all."""

import sys

import uvloop

from bench import (
    capacity,
    chat,
    companion,
    cost,
    deploy,
    endurance,
    evaluation,
    first_audio,
    loss,
    neighbour,
    opus,
    steps,
    tiling,
    tool_use,
    turns,
    watching,
)

BENCHMARKS = {
    "main-job": cost.main_job,
    "semantic": cost.semantic,
    "other-jobs": cost.other_jobs,
    "start-up": cost.start_up,
    "live": cost.live,
    "steps": steps.steps,
    "opening": steps.opening,
    "capacity": capacity.capacity,
    "tiling": tiling.tiling,
    "neighbour": neighbour.neighbour,
    "extras": cost.extras,
    "memory": endurance.memory,
    "failover": endurance.failover,
    "deploy": deploy.deploy,
    "admission": endurance.admission,
    "export": evaluation.export,
    "compare": evaluation.compare,
    "opus": opus.opus,
    "loss": loss.loss,
    "companion": companion.companion_cost,
    "captions": companion.captions,
    "tools": tool_use.tools,
    "first-audio": first_audio.first_audio,
    "chat": chat.chat,
    "views": chat.views,
    "first-answers": chat.first_answers,
    "turn-ends": turns.turn_ends,
    "backchannels": turns.backchannels,
    "watching": watching.glimpses,
    "held-still": watching.held_still,
    "false-reports": watching.false_reports,
}

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"error: there is no benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
sys.stdout.reconfigure(line_buffering=True)
for name in names:
    uvloop.run(BENCHMARKS[name]())
