"""Connects SGLang's sampler, grammars and logprobs to a tree's nodes and to a prefill's token.

Start with `sampler`, which is what the decode step calls, and then `seeds`, which decides how each
request's tokens are drawn. `first_token` applies the same rules to the token after a prompt.
In shapes, N is the number of requests, Q the nodes of each, and V the size of the vocabulary.
"""
