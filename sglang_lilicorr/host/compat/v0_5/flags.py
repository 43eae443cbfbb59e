"""The launch arguments that only this version has. Every SGLang process imports this."""

FIRST_STEP = "handle_deprecated_dp_attention"
"""Of SGLang's resolution of the arguments."""

HAS_LATENT_DRAFTERS = HAS_NEMOTRON_DIFFUSION = False

REFUSED_FIRST: tuple[str, ...] = ("grpc_mode", "smg_grpc_mode")
"""Servers without a tokenizer manager. That of --grpc-port sends its requests through one."""

# Each with the values that we serve.
SERVED: dict[str, tuple[object, ...]] = {"enable_pdmux": (None, False)}
SERVED_BY_DIFFUSION: dict[str, tuple[object, ...]] = {"enable_dp_attention": (None, False)}
