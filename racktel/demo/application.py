"""A small application that uses the OpenTelemetry SDK, set up by the usual OTEL_* variables."""

import random
import time

from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def main() -> None:
    resource = Resource.create({"service.name": "simulated-solver"})
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(), export_interval_millis=2000)
    meter = MeterProvider([reader], resource).get_meter("solver")
    traces, logs = TracerProvider(resource=resource), LoggerProvider(resource)
    traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    tracer, logger = traces.get_tracer("solver"), logs.get_logger("solver")
    steps = meter.create_counter("solver.steps", description="Simulated time steps")
    duration = meter.create_histogram(
        "solver.step.duration",
        "s",
        "Time of a simulated step",
        explicit_bucket_boundaries_advisory=[0.1, 0.2, 0.3, 0.5],
    )
    while True:
        with tracer.start_as_current_span("step"):
            seconds = random.uniform(0.1, 0.4)
            time.sleep(seconds)
            steps.add(1)
            duration.record(seconds)
            logger.emit(body="finished a simulated step", severity_number=SeverityNumber.INFO)


if __name__ == "__main__":
    main()
