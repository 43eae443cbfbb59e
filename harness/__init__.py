"""What the tests and the benchmarks share: servers, probes, tiny models, oracles and traffic."""
