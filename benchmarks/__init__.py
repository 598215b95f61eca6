"""gradwire beside its peers. Run all with `python -m benchmarks`, or name some."""
