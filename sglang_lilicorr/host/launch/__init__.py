"""This package turns the flags into a checked configuration, before any model is loaded.

SGLang resolves the arguments in steps. `resolving_view` shows the values as resolved so far, and
`declare_resolution` changes one. The `server_args` object keeps the flags as the user gave them.
"""
