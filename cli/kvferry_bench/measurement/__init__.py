"""What benchmarks and baselines share: timers, block shapes, results and facts about the machine.

- `timing` has the timers. Its `interleaved_medians` is how nearly every figure is measured.
- `figure` has the result of one measurement.
- `shapes` has the three block shapes.
- `machine` describes the hardware, and how much CPU time a hypervisor took from it.
"""
