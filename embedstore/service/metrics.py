"""The figures at /metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.hits = Counter(
            "embedstore_hits", "Inputs whose vector the store held.", ["model"], registry=registry
        )
        self.misses = Counter(
            "embedstore_misses", "Inputs whose vector it lacked.", ["model"], registry=registry
        )
        self.computed = Counter("embedstore_computed", "Vectors computed.", ["model"], registry=registry)
        self.batches = Counter("embedstore_batches", "Forward passes.", ["model"], registry=registry)
        self.queue = Gauge(
            "embedstore_queue", "Inputs that wait for their vector.", ["model"], registry=registry
        )
        self.latency = Histogram(
            "embedstore_request_seconds",
            "Time to answer.",
            ["route", "status"],
            buckets=SECONDS,
            registry=registry,
        )
