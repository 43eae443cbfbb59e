"""From a step's accepted tokens to a request's output, in SGLang's scheduler.

A step adds a run of tokens to each request. All that reads them must end up as it does when plain
decoding adds them one at a time.
"""
