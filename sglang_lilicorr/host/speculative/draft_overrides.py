"""Keeps overrides that are meant for the target out of the drafter's configuration."""

from sglang_lilicorr.host.patching import Original, patch


@patch(
    "configs.model_config.ModelConfig.__init__",
    remove_when="SGLang keeps the target's overrides from the draft model.",
)
def _override_only_the_target(original: Original, *args: object, **kwargs: object) -> None:
    """SGLang applies --json-model-override-args, such as the target's RoPE, to the drafter too."""
    if kwargs.get("is_draft_model"):
        kwargs["model_override_args"] = "{}"
    original(*args, **kwargs)
