"""What every backend shares when it is timed: CUDA calls, loops, stopping rules, telemetry."""
