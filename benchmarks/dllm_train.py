"""Trains the small diffusion model that the other dllm_* benchmarks measure."""

import typer

from sglang_lilicorr.training.small_diffusion.train import train_small_model

if __name__ == "__main__":
    typer.run(train_small_model)
