"""The benchmarks' rivals and tables, and simulators of the width policy."""
