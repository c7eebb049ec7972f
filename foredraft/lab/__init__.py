"""What researchers run: workloads, bench, replay and the report."""
