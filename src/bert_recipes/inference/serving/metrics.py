"""What `/metrics` gives Prometheus."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.responses import Response


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "bert_recipes", "registry": self._registry}
        self.requests = Counter("requests", "Requests for the model.", ["route", "status"], **own)
        self.seconds = Histogram("request_seconds", "From a request to its answer.", ["route"], **own)
        self.texts = Counter("texts", "Inputs that were answered.", **own)
        self.cut = Counter("texts_cut", "Inputs that were too long.", **own)
        self.waiting = Gauge("waiting_requests", "Requests that wait or are being answered.", **own)
        sizes = [2**power for power in range(9)]
        self.batch = Histogram("batch_texts", "Inputs that were taken from the queue together.", buckets=sizes, **own)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
