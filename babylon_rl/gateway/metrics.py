"""What the gateway tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Metrics:
    """One gateway's metrics, in a registry of their own."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.calls = Counter("babylon_calls", "Calls.", ["version", "fate"], registry=registry)
        self.seconds = Histogram("babylon_call_seconds", "Time to answer.", registry=registry)
        self.turned_away = Counter(
            "babylon_turned_away", "Calls over the limit.", registry=registry
        )
        self.unrecorded = Counter(
            "babylon_unrecorded", "Calls whose record was given up.", registry=registry
        )
        self.shadow_calls = Counter(
            "babylon_shadow_calls", "Requests to a shadow.", ["outcome"], registry=registry
        )
        self.backend_up = Gauge(
            "babylon_backend_up", "Whether a back end answers.", registry=registry
        )
