"""Times a training step of covey and of TRL on the same workloads: `python -m benchmarks`."""
