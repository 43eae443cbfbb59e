"""Trains a drafter on answers that the target writes itself. Start with `run`.

A run has two stages. `answers` stores the target's answers, and `loop` trains on them.
`online` takes the answers from a server's recording instead. Nothing here imports SGLang.
"""
