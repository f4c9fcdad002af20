"""The status, as Prometheus metrics."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensord_daemon.config import Metrics
from tensord_shm.protocol.status import Camera, Status, Usage
from tensord_shm.text import printable

log = logging.getLogger(__name__)


def serve(settings: Metrics, status: Callable[[], Status]) -> None:
    """Answer scrapes on threads of their own, which call `status`."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    try:
        start_http_server(settings.port, settings.address, registry)
    except OSError as error:
        # Inference matters more than its metrics.
        log.error("metrics: cannot listen on %s:%d: %s", settings.address, settings.port, error.strerror)


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("tensord_clients", "Open connections.", len(status.clients))
        refused = bool(status.config_error)
        yield GaugeMetricFamily("tensord_config_refused", "1 if the latest reload was refused.", refused)
        yield from _budgets(status.budgets)
        restarts = {(worker.name,): worker.restarts for worker in status.workers}
        yield _family(
            CounterMetricFamily, "worker_restarts", "Deaths of the worker's process.", ["worker"], restarts
        )
        busy = {(device.name,): device.busy for device in status.devices}
        yield _family(GaugeMetricFamily, "device_busy_ratio", "Share of the lanes in use.", ["device"], busy)
        yield from _cameras(status.cameras)

        # Models can share a name, a device and even their content, and a series must appear once.
        columns: dict[str, dict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
        for model in status.models:
            labels = (printable(model.name), model.device, model.digest[:12])
            columns["ready"][labels] = model.state == "ready"
            columns["on_fallback"][labels] = model.on_fallback
            columns["memory_bytes"][labels] += model.memory_bytes
            for name in ("runs", "failed", "dropped", "copies", "busy_seconds"):
                columns[name][labels] += getattr(model.activity, name)
            if model.activity.run_ms.p99:  # Without a sample, 0 would read as infinitely fast.
                for name, times in (("queue", model.activity.queue_ms), ("run", model.activity.run_ms)):
                    columns[f"{name}_p50"][labels] = times.p50 / 1e3
                    columns[f"{name}_p99"][labels] = times.p99 / 1e3
        names = ["model", "device", "digest"]
        for name, meaning in (
            ("ready", "1 if the model can run."),
            ("on_fallback", "1 if it runs on the CPU in place of its accelerator."),
            ("memory_bytes", "Files, weights and instances."),
        ):
            yield _family(GaugeMetricFamily, f"model_{name}", meaning, names, columns[name])
        for name, meaning in (
            ("runs", "Runs that succeeded."),
            ("failed", "Runs that the driver failed."),
            ("dropped", "Runs and frames that were never executed."),
            ("copies", "Tensors that the worker copied."),
            ("busy_seconds", "Lane time."),
        ):
            yield _family(CounterMetricFamily, f"model_{name}", meaning, names, columns[name])
        # These are no Prometheus summaries, whose sum and count would have to cover every run ever made.
        for name, meaning in (
            ("queue_p50", "Median time in the queue, over the latest runs."),
            ("queue_p99", "99th percentile of the time in the queue, over the latest runs."),
            ("run_p50", "Median time of a run, over the latest runs."),
            ("run_p99", "99th percentile of the time of a run, over the latest runs."),
        ):
            yield _family(GaugeMetricFamily, f"model_{name}_seconds", meaning, names, columns[name])


def _cameras(cameras: Sequence[Camera]) -> Iterator[Metric]:
    """Sources and errors are no labels: whoever scrapes need not be allowed to see a camera."""
    named = {(printable(camera.name),): camera for camera in cameras}
    up = {key: camera.state == "streaming" and not camera.error for key, camera in named.items()}
    yield _family(GaugeMetricFamily, "camera_up", "1 if it streams and gives results.", ["camera"], up)
    audience = {key: camera.subscribers for key, camera in named.items()}
    yield _family(GaugeMetricFamily, "camera_subscribers", "Of results and of events.", ["camera"], audience)
    for name, meaning in (
        ("pictures", "Pictures that the source delivered."),
        ("results", "Pictures that gave a result."),
        ("still", "Results for which motion spared the model."),
        ("failed", "Pictures that gave an error."),
        ("dropped", "Pictures that were overtaken while the model was busy."),
        ("events", "Events of tracks, zones and lines."),
        ("outages", "Times that the source was lost."),
        ("restarts", "Deaths of the camera's process."),
    ):
        counts = {key: getattr(camera, name) for key, camera in named.items()}
        yield _family(CounterMetricFamily, f"camera_{name}", meaning, ["camera"], counts)
    entries = {(*key, zone): count for key, camera in named.items() for zone, count in camera.entries.items()}
    yield _family(CounterMetricFamily, "camera_entries", "Into the zone.", ["camera", "zone"], entries)
    crossings = {
        (*key, line, direction): count
        for key, camera in named.items()
        for line, by_direction in camera.crossings.items()
        for direction, count in by_direction.items()
    }
    labels = ["camera", "line", "direction"]
    yield _family(CounterMetricFamily, "camera_crossings", "Of the line.", labels, crossings)
    # A class that the configuration names begins at 0, or Prometheus would not see its first as an increase.
    class_entries = {
        (*key, zone, label): camera.entries_by_class.get(label, {}).get(zone, 0)
        for key, camera in named.items()
        for label in (*camera.classes, *camera.entries_by_class)
        for zone in camera.entries
    }
    yield _family(
        CounterMetricFamily,
        "camera_class_entries",
        "Into the zone, by one class.",
        ["camera", "zone", "class"],
        class_entries,
    )
    class_crossings = {
        (*key, line, direction, label): camera.crossings_by_class.get(label, {})
        .get(line, {})
        .get(direction, 0)
        for key, camera in named.items()
        for label in (*camera.classes, *camera.crossings_by_class)
        for line, by_direction in camera.crossings.items()
        for direction in by_direction
    }
    yield _family(
        CounterMetricFamily,
        "camera_class_crossings",
        "Of the line, by one class.",
        [*labels, "class"],
        class_crossings,
    )


def _budgets(budgets: Mapping[str, Usage]) -> Iterator[Metric]:
    """A metric has one unit, so the budgets of memory and those of countable things are kept apart."""
    memory = {name: usage for name, usage in budgets.items() if name.endswith("_memory")}
    things = {name: usage for name, usage in budgets.items() if name not in memory}
    for unit, usages in (("bytes", memory), ("items", things)):
        for side, meaning in (("used", "What all clients hold."), ("limit", "The most that they may hold.")):
            values = {(name,): getattr(usage, side) for name, usage in usages.items()}
            yield _family(GaugeMetricFamily, f"budget_{side}_{unit}", meaning, ["resource"], values)


def _family(
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
    name: str,
    meaning: str,
    labels: list[str],
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"tensord_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
