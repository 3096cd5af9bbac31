"""Adding up the metrics of several front ends.

Each front end counts in its own memory. For a scrape, the supervisor asks them all for their counts and adds them up.
No file is involved, so a temporary folder that fills up or is cleaned cannot stop the server.
"""

from collections.abc import Iterable

import msgspec
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Labels = tuple[tuple[str, str], ...]


class Family(msgspec.Struct, array_like=True):
    """One metric, with the value of each of its samples by the sample's name and labels."""

    documentation: str
    type: str
    values: dict[tuple[str, Labels], float]


Counts = dict[str, Family]
"""Metrics by their names."""

encode_counts = msgspec.msgpack.encode
decode_counts = msgspec.msgpack.Decoder(Counts).decode


def read_counts(collector: Collector) -> Counts:
    """Return a process's metrics as they are now, without the times of their creation, which cannot be added up."""
    counts = {}
    for metric in collector.collect():
        values = {
            (sample.name, tuple(sample.labels.items())): sample.value
            for sample in metric.samples
            if sample.name != f"{metric.name}_created"
        }
        counts[metric.name] = Family(metric.documentation, metric.type, values)
    return counts


def add_counts(parts: Iterable[Counts]) -> Counts:
    """Return the sum of several processes' metrics."""
    total: Counts = {}
    for part in parts:
        for name, family in part.items():
            values = total.setdefault(name, Family(family.documentation, family.type, {})).values
            for sample, value in family.values.items():
                values[sample] = values.get(sample, 0.0) + value
    return total


def without_gauges(counts: Counts) -> Counts:
    """Return what still holds after a process has died: its counters and histograms."""
    return {name: family for name, family in counts.items() if family.type != "gauge"}


class CountsCollector(Collector):
    """Presents counts in the form that Prometheus' library renders."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts

    def collect(self) -> Iterable[Metric]:
        """Give each metric with its samples."""
        for name, family in self._counts.items():
            metric = Metric(name, family.documentation, family.type)
            for (sample, labels), value in family.values.items():
                metric.add_sample(sample, dict(labels), value)
            yield metric
