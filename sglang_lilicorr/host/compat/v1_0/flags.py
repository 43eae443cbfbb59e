"""These are the facts about this version's launch arguments. Every SGLang process imports them."""

FIRST_STEP = "validate_sampling_mask_max_tokens"
"""The step with which SGLang begins to resolve the arguments."""

HAS_LATENT_DRAFTERS = True
"""Whether SGLang's DFlash model can have latent attention."""
HAS_NEMOTRON_DIFFUSION = True
"""Whether SGLang has the model Nemotron-Labs-Diffusion."""

REFUSED_FIRST: tuple[str, ...] = ("cuda_graph_persistence",)
"""SGLang would act on these before our usual checks, or ask for a package that would not help."""

# These extend the tables of `launch.refusals`, which map an argument to the values that we serve.
SERVED: dict[str, tuple[object, ...]] = {
    "training_free_loop": (None,),
    "lm_head_vp_size": (1,),
}
SERVED_BY_DIFFUSION: dict[str, tuple[object, ...]] = {}
