"""This package turns a step's accepted tokens into a request's output, in SGLang's scheduler.

A step adds a *run* of several tokens to each request. Everything that reads them must end up as it
does when plain decoding adds them one at a time.
"""
