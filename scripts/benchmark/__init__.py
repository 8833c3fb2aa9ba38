"""Support code for scripts/bench.py, scripts/bench_commands.py and scripts/gpu-check."""
