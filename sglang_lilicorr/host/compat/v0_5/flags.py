"""These are the facts about this version's launch arguments. Every SGLang process imports them."""

FIRST_STEP = "handle_deprecated_dp_attention"
"""The step with which SGLang begins to resolve the arguments."""

HAS_LATENT_DRAFTERS = False
"""Whether SGLang's DFlash model can have latent attention."""
HAS_NEMOTRON_DIFFUSION = False
"""Whether SGLang has the model Nemotron-Labs-Diffusion."""

REFUSED_FIRST: tuple[str, ...] = ("grpc_mode", "smg_grpc_mode")
"""These start a server without a tokenizer manager. The server of --grpc-port does use one."""

# These extend the tables of `launch.refusals`, which map an argument to the values that we serve.
SERVED: dict[str, tuple[object, ...]] = {"enable_pdmux": (None, False)}
SERVED_BY_DIFFUSION: dict[str, tuple[object, ...]] = {"enable_dp_attention": (None, False)}
