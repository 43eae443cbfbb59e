"""An answer in the format of each of SGLang's tool-call and reasoning parsers."""
# ruff: noqa: RUF001

from sglang.srt.parser.reasoning_parser import ReasoningParser

SAID = "Sure, let me look 🙂 for you. "
THOUGHT = "The user wants a sum, 你好."
_JSON = '{"name": "add", "arguments": {"x": #}}'
_PAIR = "<arg_key>x</arg_key><arg_value>#</arg_value>"
_INVOKE = '<invoke name="add">\n<parameter name="x">#</parameter>\n</invoke>\n'
_FUNCTION = "<function=add>\n<parameter=x>\n#\n</parameter>\n</function>"
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_M3 = "]<]minimax[>["


def _calls(one, between="", around=("", ""), said=SAID):
    """Text, then `add` of 17 and of 28. With `between` None, the format has room for one call."""
    calls = [one.replace("#", x) for x in (["17"] if between is None else ["17", "28"])]
    return said + around[0] + (between or "").join(calls) + around[1]


def _tagged(prefix, calls):
    one = (
        f'<{prefix}invoke name="add">\n<{prefix}parameter name="x" string="false">#'
        f"</{prefix}parameter>\n</{prefix}invoke>\n"
    )
    return _calls(one, around=(f"<{prefix}{calls}>\n", f"</{prefix}{calls}>"))


_BY_FAMILY = {
    "apertus2509": _calls('{"add": {"x": #}}', ", ", ("<|tools_prefix|>[", "]<|tools_suffix|>")),
    "beam": _calls(
        ' to=add<|channel|>analysis <|constrain|>xml<|message|><rfl:parameter name="x">\n#\n'
        "</rfl:parameter><|end|><|start|>assistant",
        said="",
    ),
    "cohere_command4": _calls(
        '{"tool_call_id": "#", "tool_name": "add", "parameters": {"x": #}}',
        ",",
        ("<|START_ACTION|>[", "]<|END_ACTION|>"),
    ),
    "deepseekv3": _calls(
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{"x": #}\n```<｜tool▁call▁end｜>',
        "\n",
        _DEEPSEEK,
    ),
    "deepseekv31": _calls(
        '<｜tool▁call▁begin｜>add<｜tool▁sep｜>{"x": #}<｜tool▁call▁end｜>', "", _DEEPSEEK
    ),
    "deepseekv32": _tagged("｜DSML｜", "function_calls"),
    "deepseekv4": _tagged("｜DSML｜", "tool_calls"),
    "deepseekv41": _tagged("｜DSML｜ ", "calls"),
    "dots": _calls(_INVOKE, around=("<dots_function_call>\n", "</dots_function_call>")),
    "gemma4": _calls("<|tool_call>call:add{x:#}<tool_call|>"),
    "gigachat3": _calls("<|function_call|>" + _JSON, None),
    "gigachat35 gigachat4": _tagged("｜GCML｜", "tool_calls"),
    "glm glm45 ling3 poolside_v1 spark25": _calls(f"<tool_call>add\n{_PAIR}\n</tool_call>", "\n"),
    "flint glm47": _calls(f"<tool_call>add{_PAIR}</tool_call>"),
    "gpt-oss": _calls(
        "<|start|>assistant<|channel|>commentary to=functions.add<|constrain|>json<|message|>"
        '{"x": #}<|call|>'
    ),
    "hermes": _calls(f"<tool_call>{_JSON}</tool_call>"),
    "hunyuan": _calls(
        f"<tool_call>add<tool_sep>\n{_PAIR}\n</tool_call>\n",
        "",
        ("<tool_calls>\n", "</tool_calls>"),
    ),
    "inkling inkling2": _calls(
        '<|message_model|>add<|content_invoke_tool_json|>{"name":"add","args":{"x":#}}'
        "<|end_message|>"
    ),
    "interns1": _calls(
        '<|action_start|> <|plugin|>\n{"name": "add", "parameters": {"x": #}}<|action_end|>'
    ),
    "iquest_q1": _calls(f"<iquest_tool_call>add{_PAIR}</iquest_tool_call>"),
    "k2_horizon": _calls(f"<ifm|tool_call>{_JSON}</ifm|tool_call>"),
    "kimi_k2": _calls(
        '<|tool_call_begin|>functions.add:#<|tool_call_argument_begin|>{"x": #}<|tool_call_end|>',
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "kimi_k3": _calls(
        '<|open|>call tool="add" index="#"<|sep|><|open|>argument key="x" type="number"<|sep|>#'
        "<|close|>argument<|sep|><|close|>call<|sep|>",
        around=("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    ),
    "lfm2": _calls("add(x=#)", ", ", ("<|tool_call_start|>[", "]<|tool_call_end|>")),
    "llama3": _calls(_JSON, ";", ("<|python_tag|>", "")),
    "granite_toolcall_parser mimo nanbeige qwen3_coder step3p5 step5": _calls(
        "<tool_call>\n<function=add>\n<parameter=x>#</parameter>\n</function>\n</tool_call>", "\n"
    ),
    "ernie55": _calls(_INVOKE, around=("<ernie:tool_call>\n", "</ernie:tool_call>")),
    "qwen4": _calls(f"<tool_call>\n{_FUNCTION}\n</tool_call>", "\n"),
    "zyphra_xml": _calls(f"<zyphra_tool_call>\n{_FUNCTION}\n</zyphra_tool_call>", "\n"),
    "minicpm5": _calls('<function name="add"><param name="x">#</param></function>', "\n"),
    "minimax-m2": _calls(_INVOKE, around=("<minimax:tool_call>\n", "</minimax:tool_call>")),
    "minimax-m3": _calls(
        f'{_M3}<invoke name="add">{_M3}<x>#{_M3}</x>{_M3}</invoke>',
        around=(f"{_M3}<tool_call>", f"{_M3}</tool_call>"),
    ),
    "mistral": _calls('[TOOL_CALLS]add[ARGS]{"x": #}'),
    "muse": _calls(
        '<atem:invoke name="add">\n<atem:parameter name="x">#</atem:parameter>\n</atem:invoke>\n',
        around=(" to=add<|message|><atem:function_calls>\n", "</atem:function_calls><|eot|>"),
        said="",
    ),
    "pythonic": _calls("add(x=#)", ", ", ("[", "]")),
    "qwen qwen25 trinity xing4_0": _calls(f"<tool_call>\n{_JSON}\n</tool_call>", "\n"),
    "step3": _calls(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="add">\n'
        '<steptml:parameter name="x">#</steptml:parameter>\n</steptml:invoke><｜tool_call_end｜>',
        "\n",
        ("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"),
    ),
}
CALLS = {name: text for names, text in _BY_FAMILY.items() for name in names.split()}

_ANSWER_OPENERS = {
    "beam": "<|channel|>final<|message|>",
    "gpt-oss": "<|start|>assistant<|channel|>final<|message|>",
    "inkling": "<|content_text|>",
    "inkling2": "<|content_text|>",
    "muse": "<|start|>assistant to=user<|message|>",
}


def reasoned(parser):
    """A thought, then text and calls in Qwen's format."""
    detector = ReasoningParser(parser).detector
    opening = detector.think_start_token + (detector.think_start_self_label or "")
    closing = detector.think_end_token + _ANSWER_OPENERS.get(parser, "")
    return opening + THOUGHT + closing + CALLS["qwen25"]
