"""This is our part of SGLang's HTTP process, which runs the tokenizer manager.

`admission` follows a request in, and calls `privacy`, `checks` and `streams` on its way.
"""
