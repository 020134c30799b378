"""What every backend shares when it is timed: CUDA calls, the loop, the stopping rule."""
