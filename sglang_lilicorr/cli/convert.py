"""`lilicorr convert` rewrites a drafter as safetensors or as GGUF."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sglang_lilicorr.errors import LiLiCorrError


class DType(StrEnum):
    """The values of --dtype."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    Q8_0 = "q8_0"


def convert(
    draft_model_path: Annotated[
        str, typer.Option(help="The drafter: a folder, a file or a Hub id.")
    ],
    output: Annotated[Path, typer.Option(help="A new folder, or a new file that ends in .gguf.")],
    model_path: Annotated[
        str | None, typer.Option(help="The target, whose vocabulary a GGUF drafter must hold.")
    ] = None,
    dtype: Annotated[
        DType | None,
        typer.Option(help="The type of the weights. Default: the narrowest that loses nothing."),
    ] = None,
    backbone_only: Annotated[
        bool, typer.Option("--backbone-only", help="Leave out the head, to get plain DFlash.")
    ] = False,
) -> None:
    """Write any drafter in the public safetensors form, or as GGUF for llama.cpp."""
    from sglang_lilicorr.checkpoint import export
    from sglang_lilicorr.checkpoint.gguf_vocabulary import add_vocabulary
    from sglang_lilicorr.checkpoint.gguf_write import export_gguf
    from sglang_lilicorr.checkpoint.load import load_drafter
    from sglang_lilicorr.checkpoint.public import ignored_by_stock

    is_gguf = output.suffix.lower() == ".gguf"
    if is_gguf and model_path is None:
        raise LiLiCorrError("A GGUF drafter holds its target's tokens. Add --model-path.")
    if not is_gguf and (model_path or dtype == DType.Q8_0):
        raise LiLiCorrError("--model-path and --dtype q8_0 need an --output that ends in .gguf.")
    export.check_unused(output)
    config, tensors = load_drafter(draft_model_path)
    if backbone_only:
        config, tensors = export.backbone_only(config, tensors)
    dtype_name = dtype.value if dtype else export.lossless_dtype(tensors)
    if model_path is not None:
        export_gguf(output, config, tensors, dtype_name, partial(add_vocabulary, model_path))
    else:
        export.export_drafter(output, config, tensors, dtype_name)
        if ignored := ignored_by_stock(config):
            typer.echo(f"Warning: stock SGLang ignores {', '.join(ignored)}.", err=True)
    typer.echo(f"Wrote {output}: a {config.kind} drafter in {dtype_name}.")
