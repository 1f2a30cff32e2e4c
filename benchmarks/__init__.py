"""The benchmarks reported in `docs/`. Run each as `python -m benchmarks.NAME`."""
