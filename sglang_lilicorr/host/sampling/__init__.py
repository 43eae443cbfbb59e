"""SGLang's sampler, grammars and logprobs, for a tree and for a prefill's token."""
