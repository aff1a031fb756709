"""The worker: owns memory, copies bytes, keeps labels and reports. It knows nothing of caching."""
