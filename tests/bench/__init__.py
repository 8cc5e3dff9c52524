"""The benchmark. `./dev bench` runs it, and docs/performance.md describes the method."""
