"""Runs LILICORR's decode step inside SGLang's scheduler. Start with `worker`."""
