"""Our part of SGLang's HTTP process: request checks, streams and acceptance figures."""
