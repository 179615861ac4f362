"""`make gpu-check`: the GPU tests and timings, within a time limit."""
