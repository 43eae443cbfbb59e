"""The launch arguments that only this version has. Every SGLang process imports this."""

FIRST_STEP = "validate_sampling_mask_max_tokens"
"""Of SGLang's resolution of the arguments."""

HAS_LATENT_DRAFTERS = HAS_NEMOTRON_DIFFUSION = True

# Each with the values that we serve.
SERVED: dict[str, tuple[object, ...]] = {
    "cuda_graph_persistence": (None,),
    "training_free_loop": (None,),
    "lm_head_vp_size": (1,),
}
SERVED_BY_DIFFUSION: dict[str, tuple[object, ...]] = {}
