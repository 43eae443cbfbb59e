"""Runs the `lilicorr` command as `python -m sglang_lilicorr.cli`, which torchrun needs."""

from sglang_lilicorr.cli import main

main()
