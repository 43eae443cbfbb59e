"""Lists the architectures whose aux hidden states SGLang can pass to a drafter.

Asking SGLang would mean importing all its models, which takes a minute. A contract test keeps the
list equal to what SGLang has.
"""

# In the first two groups, the last line holds the names that SGLang 1.0 added.
_BY_SUFFIX = {
    "ForCausalLM": """
        Beam DeepseekV2 DeepseekV3 DeepseekV32 Gemma3 Gemma4 Glm4MoeLite GlmMoeDsa GptOss
        IQuestCoder InternLM3 KimiK3Linear KimiLinear Laguna Lfm2 Lfm2Moe Llama Llama4 Mellum MiMoV2
        MiMoV2Flash Ministral3 Mistral MistralLarge3 MuseGlimmer Nanbeige NemotronH NemotronHPuzzle
        Phi3 Qwen2 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe TeleFLM
        Ergo Flint GigaChat4 MiniCPM5 MistralLarge4
    """,
    "ForConditionalGeneration": """
        Cosmos3 Gemma4 Gemma4Unified Glm5Next Inkling InternS1Pro InternS2Mobius InternS2Preview
        KimiK25 KimiK3 Lfm2Vl Llama4 MiniMaxM3Sparse MuseGlimmer MuseSpark Qwen3VL Qwen3VLMoe
        Qwen3_5 Qwen3_5Moe Qwen4Exp
        KimiK31 Pixtral
    """,
    "": "NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3",
}
_SERVABLE = {name + suffix for suffix, names in _BY_SUFFIX.items() for name in names.split()}


def is_servable(architecture: str) -> bool:
    return architecture in _SERVABLE
