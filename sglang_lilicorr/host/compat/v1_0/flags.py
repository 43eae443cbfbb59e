"""The launch arguments that only this version has. Every SGLang process imports this."""

FIRST_STEP = "validate_sampling_mask_max_tokens"
"""Of SGLang's resolution of the arguments."""

HAS_LATENT_DRAFTERS = HAS_NEMOTRON_DIFFUSION = True

REFUSED_FIRST: tuple[str, ...] = ("cuda_graph_persistence",)
"""SGLang acts on these before we check a launch, or asks for a package that would not help."""

# Each with the values that we serve.
SERVED: dict[str, tuple[object, ...]] = {
    "training_free_loop": (None,),
    "lm_head_vp_size": (1,),
}
SERVED_BY_DIFFUSION: dict[str, tuple[object, ...]] = {}
