"""Requests with odd values in their fields, beside good ones that must keep their answers.

Fields that name a host, a URL or a socket are left out.
"""

import json
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

from harness.soak import chats
from harness.soak.traffic import Order, send
from sglang_lilicorr.http_client import local_session

WHOLE = [0, 1, 2, 3, 7, -1, -2, -5, -100, 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63), 10**30]
REAL = [0, 1, 2, -1, -2, 0.5, 1e-6, 1e-7, 1e-30, 1e-40, 1e-320, 1e29, 1e30, 1e39, 1e308, -1e39]
REAL += [-3e38, math.inf, -math.inf, math.nan]
TEXT = ["", " ", "a", "\0", "a\0b", "\ud800", "🚀", "(", "[a-", "a{9999999999}", "<|im_end|>", "{}"]
ANY = [None, True, False, "factor", ["factor"], [], {}, [[]], [None], {"a": {"b": [1]}}, 1.5, -1]
ANY += [[True], [1], [{}], [0, 0]]
SCHEMAS = [{"type": "integer"}, {"enum": []}, {"$ref": "#"}, {"type": "nothing"}, False, [], 5]
SCHEMAS += [{"type": "string", "minLength": 5, "maxLength": 2}, {"const": "\0"}, {"pattern": "("}]
REGEXES = ["a", "a|b", "[0-9]+", "(a*)*", "[^\\s\\S]", "^$", "(?=a)b", "\\1", "你好", ".{3}"]
EBNFS = ['root ::= "a"', "root ::= root", 'root ::= ""', "root ::= x", 'root ::= root "a" | "b"']
TAGS = [{"type": "structural_tag", "format": {"type": "const_string", "value": "ab"}}, {}]
TAGS += [{"type": "structural_tag", "format": {}}, {"structures": [], "triggers": [""]}]


def misbehaving() -> type:
    """Made in a function, so that it is pickled whole."""

    class Misbehaving(CustomLogitProcessor):
        """Goes wrong as `how` says, once the answer has `after` tokens."""

        def __call__(self, logits, custom_param_list=None):
            (params,) = custom_param_list
            if len(params["__req__"].output_ids) < params["after"]:
                return logits
            if params["how"] == "raise":
                raise KeyError("asked to")
            return logits[:, :3] if params["how"] == "cut" else logits.fill_(float(params["how"]))

    return Misbehaving


class Fuzzer:
    def __init__(self, rng: random.Random, prompts: list[list[int]], config) -> None:
        """`config` is the model's."""
        self.rng, self.prompts, self.config = rng, prompts, config
        self.sessions: list[str] = []
        self._processor = misbehaving().to_str()

    def request(self) -> tuple[str, dict]:
        """A sound request with one to three fields changed."""
        rng = self.rng
        route = rng.choices(["/generate", *chats.ROUTES], [14, 3, 2, 1, 1])[0]
        length, stream = rng.randint(1, 12), rng.random() < 0.3
        if route == "/generate":
            params = {"max_new_tokens": length} | rng.choice([{}, {"temperature": 0}, {"top_k": 9}])
            body = {"input_ids": rng.choice(self.prompts), "sampling_params": params}
            body |= {"stream": stream, "return_logprob": rng.random() < 0.4}
        else:
            body = params = chats.body_for(route, "Count to 3", length, stream)
            body["temperature"] = rng.choice([0, 1])
        for _ in range(rng.randint(1, 3)):
            of_sampling, of_request, joint = self._changes(route)
            if rng.random() < 0.25:
                for fields, more in zip((body, params), rng.choice(joint), strict=True):
                    fields.update(more)
                continue
            fields, choices = rng.choice([(params, of_sampling), (body, of_request)])
            name = rng.choice(list(choices))
            fields[name] = rng.choice(ANY if rng.random() < 0.15 else choices[name])
        return route, body

    def _changes(self, route: str) -> tuple[dict, dict, list[tuple[dict, dict]]]:
        rng, size, width = self.rng, self.config.vocab_size, self.config.hidden_size
        ids = [*WHOLE, size - 1, size, size + 1]
        id_lists = [rng.sample(ids, 2), [rng.choice(ids)], [rng.randrange(size)], [1, 1]]
        some = range(min(size, 500))
        biases = [{str(rng.choice(ids + TEXT)): 1}, {"5": rng.choice(REAL)}, {"5": 1, "05": 2}]
        biases += [dict.fromkeys(map(str, some), rng.choice(REAL))]
        own = ["thinking_budget", "dllm_algorithm", "threshold", "return_dllm_steps", "__req__"]
        own += ["__sglang_reasoning_end_token_ids", "__sglang_reasoning_in_grammar"]
        rule = {"dllm_algorithm": rng.choice(["top_k", "factor", "credit", "joint_threshold"])}
        option = rng.choice(["count", "factor", "threshold", "rank_by"])
        sampling = {
            **_each("top_k min_new_tokens stream_interval beam_width", WHOLE),
            **_each("n sampling_seed seed", WHOLE),
            **_each("temperature top_p min_p repetition_penalty", REAL),
            **_each("frequency_penalty presence_penalty", REAL),
            **_each("ignore_eos skip_special_tokens no_stop_trim", [True, False]),
            "max_new_tokens": WHOLE,
            "stop": [*TEXT, rng.sample(TEXT, 2), ["a"] * 40],
            "stop_regex": [*TEXT, *REGEXES, rng.sample(REGEXES, 2)],
            "stop_token_ids": id_lists,
            "logit_bias": biases,
            "regex": TEXT + REGEXES,
            "ebnf": TEXT + EBNFS,
            "json_schema": [*TEXT, *map(json.dumps, SCHEMAS)],
            "structural_tag": [*TEXT, *map(json.dumps, TAGS)],
            "custom_params": [
                *ANY,
                {rng.choice(own): rng.choice(ANY + WHOLE + id_lists)},
                rule | {option: rng.choice(ANY + REAL + WHOLE)},
            ],
            "watermark": [{"key": "a"}, True],
        }
        session = {"id": rng.choice([*self.sessions, "none"])}
        turn = {"rid": TEXT, "offset": WHOLE, "replace": [True], "drop_previous_output": [True]}
        key = rng.choice(list(turn))
        request = {
            **_each("priority routed_dp_rank max_thinking_tokens", WHOLE),
            **_each("extra_key cache_salt lora_path session_id", TEXT),
            **_each("return_hidden_states return_routed_experts", [True]),
            "custom_logit_processor": [*TEXT, '{"callable": "00"}', self._processor],
            "session_params": [session, session | {key: rng.choice(turn[key] + ANY)}, {"x": 1}],
            "rid": [f"{text}{rng.getrandbits(64)}" for text in TEXT],
        }
        if route == "/generate":
            request |= _each(_SWITCHES, [True, False])
            request |= _each(_POSITIONS, id_lists)
            request |= _each("logprob_start_len top_logprobs_num", ids)
            request |= _each("lora_id routing_key conversation_id", TEXT)
            request |= {"input_ids": [*id_lists, id_lists, [[], [5]]], "text": [*TEXT, TEXT[:3]]}
            request |= _each("positional_embed_overrides kv_hints", ANY)
            request |= {"sampling_params": ANY, "received_time": REAL}
        else:
            formats = [
                {"type": "json_schema", "json_schema": {"name": "a", "schema": s}} for s in SCHEMAS
            ]
            request |= _each("max_tokens min_tokens top_logprobs logprobs", ids)
            request |= {"prompt": TEXT + id_lists, "echo": [True], "response_format": formats}
            request |= {"tool_choice": ["required", "none", {"type": "function"}], "input": TEXT}
            request |= {"messages": [[{"role": "user", "content": text}] for text in TEXT]}
        rows = [[float(rng.choice([0.5, 0.5, *REAL]))] * rng.choice([width, width, 3, 0])] * 2
        failing = {"how": rng.choice(["raise", "cut", "nan", "inf", "-inf"])}
        failing["after"] = rng.randint(0, 5)
        eos, filters = self.config.eos_token_id, {"temperature": 1, "top_p": 0.9}
        joint = [
            ({"input_ids": None, "input_embeds": rows}, {}),
            ({"custom_logit_processor": self._processor}, {"custom_params": failing}),
            ({"session_params": session}, {}),
            ({"return_sampling_mask": True}, {"top_k": rng.choice([1, 3, 4096]), **filters}),
            ({}, {"custom_params": {"speculate": rng.choice([False, *ANY])}}),
            ({"return_logprob": True, "logprob_start_len": rng.choice([0, 1, 3])}, {}),
            ({"require_reasoning": True, "max_thinking_tokens": rng.choice(WHOLE)}, {}),
            ({}, {"min_new_tokens": 1, "stop_token_ids": rng.choice([*id_lists, [*some]])}),
            ({}, {"regex": rng.choice(REGEXES), "logit_bias": {str(eos): -1e39}, **filters}),
            ({}, {"regex": rng.choice(REGEXES), "min_new_tokens": 4, "max_new_tokens": 9}),
            ({}, {"regex": rng.choice(REGEXES), "ignore_eos": True}),
        ]
        return sampling, request, joint


_SWITCHES = (
    "return_logprob return_text_in_logprobs return_sampling_mask return_indexer_topk "
    "return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs return_prompt_token_ids "
    "return_flat_raw_top_logprobs_b64 return_entropy return_bytes require_reasoning background "
    "log_metrics no_logs"
)
_POSITIONS = "token_ids_logprob multi_item_delimiter_indices token_indices_to_pool"


def _each(names: str, values: list) -> dict[str, list]:
    return dict.fromkeys(names.split(), values)


def good_answers(url: str, prompts: list[list[int]]) -> list[Order]:
    """Requests with the answers that they get alone, greedy or from a seed."""
    kinds = [{"temperature": 0}, {"temperature": 1.0, "top_p": 0.95, "sampling_seed": 1}]
    bodies = [
        {"input_ids": prompt, "sampling_params": {"max_new_tokens": 24} | kinds[place % 2]}
        | {"return_logprob": place % 3 == 0}
        for place, prompt in enumerate(prompts)
    ]
    return [send(url, Order(body)) for body in bodies]


def soak(
    url: str, fuzzer: Fuzzer, good: list[Order], count: int, clients: int
) -> tuple[Counter, list[str]]:
    """`count` fuzzed requests, and a good one for every three. A dead server raises an error."""

    def post(route: str, body: dict):
        # `requests` would refuse NaN, which Python's JSON carries.
        headers = {"Content-Type": "application/json"}
        return local_session().post(url + route, json.dumps(body), headers=headers, timeout=120)

    def try_odd(route: str, body: dict) -> tuple[str, str | None]:
        try:
            response = post(route, body)
        except OSError as error:
            return "faults", f"{error!r:.80} for {route} {body!r:.600}"
        is_error = response.status_code >= 500
        detail = f"{response.text:.200} for {route} {body!r:.600}"
        return f"HTTP {response.status_code}", detail if is_error else None

    def try_good(order: Order) -> tuple[str, str | None]:
        got = post("/generate", order.body).json()
        if got.get("output_ids") == order.answers[0]["output_ids"]:
            return "good requests equal", None
        return "faults", f"{got} for {order.body}"

    fuzzer.sessions = [
        post("/open_session", {"capacity_of_str_len": 1000, "streaming": streaming}).json()
        for streaming in (False, True)
    ]
    jobs = []
    with ThreadPoolExecutor(clients) as pool:
        for place in range(count):
            jobs.append(pool.submit(try_odd, *fuzzer.request()))
            if place % 3 == 0:
                jobs.append(pool.submit(try_good, fuzzer.rng.choice(good)))
    verdicts = [job.result() for job in jobs if not job.exception()]
    lines = [f"{verdict}: {detail}" for verdict, detail in verdicts if detail]
    if len(verdicts) < len(jobs):
        raise RuntimeError(
            "The server is gone. The first to notice:\n" + "\n".join(lines[:clients])
        )
    for session in fuzzer.sessions:
        post("/close_session", {"session_id": session})
    return Counter([verdict for verdict, _ in verdicts], requests=count), lines
