"""Holds what differs between SGLang's versions. The rest of `host` uses `installed`."""
