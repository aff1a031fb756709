"""Collects the samples that SGLang turns into its own histograms of a storage backend."""

import threading

from sglang.srt.observability.metrics_collector import StorageMetrics


class MetricSamples:
    """Owns the samples that SGLang has not fetched yet. Any thread may call it."""

    def __init__(self, is_enabled: bool) -> None:
        """Start with no samples. Without `is_enabled` none is kept, since nobody fetches them."""
        self._is_enabled = is_enabled
        self._metrics = StorageMetrics()
        self._lock = threading.Lock()

    def on_read(self, pages: int, byte_count: int, seconds: float) -> None:
        if self._is_enabled and pages:
            with self._lock:
                self._metrics.prefetch_pgs.append(pages)
                self._metrics.prefetch_bandwidth.append(byte_count / seconds / 1e9)

    def on_written(self, pages: int, byte_count: int, seconds: float) -> None:
        if self._is_enabled and pages:
            with self._lock:
                self._metrics.backup_pgs.append(pages)
                self._metrics.backup_bandwidth.append(byte_count / seconds / 1e9)

    def take(self) -> StorageMetrics:
        """Return the samples since the last call, and forget them."""
        with self._lock:
            metrics, self._metrics = self._metrics, StorageMetrics()
        return metrics
