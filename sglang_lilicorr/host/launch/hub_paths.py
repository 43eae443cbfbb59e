"""This module lets a launch by Hub id work where the Hub's mirror cannot list a model's files."""

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.hub import HubModel


def declare_folders(server_args: ServerArgs) -> None:
    """Hand SGLang a local folder for a model that it cannot download. Clients still use the id."""
    if envs.SGLANG_USE_MODELSCOPE.get():
        return
    args = resolving_view(server_args)
    model = args.model_path
    tokenizer = args.tokenizer_path

    def loadable(name: str, with_weights: bool) -> str:
        return HubModel(name, args.revision, args.download_dir).loadable(with_weights)

    fields = {}
    if (folder := loadable(model, with_weights=args.load_format != "dummy")) != model:
        fields["model_path"] = folder
        fields["served_model_name"] = args.served_model_name or model
    if tokenizer and (folder := loadable(tokenizer, with_weights=False)) != tokenizer:
        fields["tokenizer_path"] = folder
    if fields:
        declare_resolution(server_args, "sglang-lilicorr", **fields)
