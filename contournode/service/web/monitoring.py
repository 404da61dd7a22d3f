"""The health check and the metrics. Neither names a patient."""

from collections.abc import Iterator, Mapping
from http import HTTPStatus

from flask import Blueprint, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from contournode import __version__
from contournode.service.web.access import needs
from contournode.service.web.node_view import node
from contournode.storage import activity

routes = Blueprint("monitoring", __name__)


@routes.get("/healthz")
@needs(None)
def healthz() -> tuple[dict[str, object], HTTPStatus]:
    health = node.health()
    return (
        {
            "healthy": not health.problems,
            "problems": health.problems,
            "worker": health.worker,
            "listening": health.is_listening,
        },
        HTTPStatus.SERVICE_UNAVAILABLE if health.problems else HTTPStatus.OK,
    )


@routes.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(_Metrics()), content_type="text/plain; version=0.0.4; charset=utf-8")


class _Metrics(Collector):
    def collect(self) -> Iterator[Metric]:
        health = node.health()
        with node.job_log.read() as session:
            counts, totals = activity.jobs_by_state(session), activity.totals(session)
            backlogs = {name: activity.backlog(session, name) for name in node.config.destination_names}
            queued_seconds = activity.longest_queued_seconds(session)
        build = {"version": __version__, "model_version": health.model_version or "", "device": health.device or ""}
        yield InfoMetricFamily("contournode_build", "The node's version and its models'.", build)
        for name, meaning, value in (
            ("healthy", "1 when /healthz answers 200.", not health.problems),
            ("worker_ready", "1 when the worker is running with its models loaded.", health.worker == "ready"),
            ("listener_up", "1 when the DICOM port takes connections.", health.is_listening),
            ("disk_free_bytes", "Free space on the data folder's disk.", node.data.free_mb() * 10**6),
            ("queue_wait_seconds", "How long the oldest queued job has waited.", queued_seconds),
        ):
            yield GaugeMetricFamily(f"contournode_{name}", meaning, value)
        for name, meaning, value in (
            ("results", "Structure sets written.", totals.results),
            ("flagged_results", "Structure sets written with a flag.", totals.flagged_results),
            ("failures", "Times that a job has failed.", totals.failures),
            ("contouring_seconds", "Time spent making those structure sets.", totals.contouring_seconds),
        ):
            yield CounterMetricFamily(f"contournode_{name}", meaning, value)
        yield _gauges("jobs", "Jobs in each state.", "state", counts)
        waiting, failed = (
            {name: getattr(each, key) for name, each in backlogs.items()} for key in ("waiting", "failed")
        )
        yield _gauges("deliveries_waiting", "Results not yet delivered.", "destination", waiting)
        yield _gauges("deliveries_failed", "Deliveries that need a person.", "destination", failed)
        delivered_at = {name: int(at) for name, each in backlogs.items() if (at := each.last_delivered_at)}
        yield _gauges("last_delivery_timestamp_seconds", "When a result last got through.", "destination", delivered_at)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"contournode_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
