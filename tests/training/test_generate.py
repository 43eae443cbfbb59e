import pytest
import torch

from sglang_lilicorr.hf_target.attention import use_decode_kernel
from sglang_lilicorr.hf_target.generate import LOOP_TOKENS, generate
from sglang_lilicorr.hf_target.teacher_force import teacher_force
from sglang_lilicorr.kernels.decode_attention import decode_attention, decode_attention_torch
from sglang_lilicorr.training.self_prompts import write_prompts
from tests.training.tiny import tiny_target

PROMPTS = [[0, 5, 6, 9], [0, 5, 6, 10, 11, 12, 13, 14], [0, 5, 6, 20, 21], [0, 5, 6, 30, 31, 32]]
KINDS = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "gemma3_text": {"sliding_window": 4, "head_dim": 16},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba": {},
    "openai-gpt": {},  # It has no cache at all.
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_records_what_one_plain_forward_gives(kind):
    target = tiny_target(kind, **KINDS[kind])
    seen = []
    writer = tiny_target(kind, **KINDS[kind])
    use_decode_kernel(writer.model)
    answers = generate(writer, PROMPTS, (0, 2), 9)
    target.layers[2].register_forward_hook(lambda _m, _i, out: seen.append(out))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        start = answer.start
        assert answer.tokens[:start].tolist() == prompt
        assert len(answer.tokens) == start + 9 or answer.tokens[-1] == 1
        log_probs = target.model(answer.tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
        assert answer.tokens[start:].tolist() == log_probs.argmax(-1).tolist()
        stored = log_probs.gather(1, answer.top_ids[start:].long())
        torch.testing.assert_close(answer.top_log_probs[start:].float(), stored, atol=1e-2, rtol=0)
        stream = (seen[-1] if torch.is_tensor(seen[-1]) else seen[-1][0])[0]
        torch.testing.assert_close(
            answer.aux_hidden[:-1, 32:].float(), stream[:-1], atol=1e-3, rtol=1e-2
        )


@pytest.mark.parametrize("kind", KINDS)
def test_reading_an_answer_records_what_writing_it_did(kind):
    target = tiny_target(kind, **KINDS[kind])
    written = {tuple(a.tokens.tolist()): a for a in generate(target, PROMPTS, (0, 2), 9)}
    starts = [answer.start for answer in written.values()]
    for read in teacher_force(target, [list(text) for text in written], starts, (0, 2)):
        wanted = written.pop(tuple(read.tokens.tolist()))
        assert read.is_given and read.start == wanted.start
        assert read.top_ids[:, 0].equal(wanted.top_ids[:, 0])
        torch.testing.assert_close(read.top_log_probs, wanted.top_log_probs, atol=1e-2, rtol=0)
        torch.testing.assert_close(read.aux_hidden, wanted.aux_hidden, atol=1e-3, rtol=2e-2)
    assert not written


@pytest.mark.parametrize("shortest", [1, 2, 5])
def test_prompts_of_any_lengths_are_read_in_one_pass_and_answered_as_if_alone(shortest):
    target = tiny_target(num_key_value_heads=1)
    prompts = [[0, *range(5, 4 + length)] for length in (40, shortest, 17)]
    forwards = []
    target.model.register_forward_hook(lambda *_: forwards.append(1))
    together = generate(target, prompts, (1,), 6)
    assert len(forwards) <= 2 + 6 or shortest == 1
    for prompt, answer in zip(prompts, together, strict=True):
        (alone,) = generate(target, [prompt], (1,), 6)
        assert answer.tokens.equal(alone.tokens)
        torch.testing.assert_close(answer.aux_hidden, alone.aux_hidden, atol=1e-3, rtol=2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kv_heads", "size", "length"), [(2, 64, 37), (6, 16, 1), (1, 80, 16)])
def test_the_decode_kernel_equals_its_twin(dtype, kv_heads, size, length):
    torch.manual_seed(0)
    queries = torch.randn(3, 6, size, dtype=dtype)
    keys, values = torch.randn(2, 3, kv_heads, length + 5, size, dtype=dtype)[..., :length, :]
    mask = torch.arange(length) >= torch.tensor([[0], [length // 2], [length - 1]])
    inputs = queries, keys, values, mask, 0.2
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        decode_attention(*inputs), decode_attention_torch(*inputs), atol=tolerance, rtol=0
    )


def test_an_answer_that_loops_is_ended():
    target = tiny_target(initializer_range=0.001, tie_word_embeddings=True)  # It echoes its input.
    (answer,) = generate(target, [[0, 9]], (0,), 200)
    assert answer.tokens[2:].tolist() == [9] * (LOOP_TOKENS + 1)


def test_no_answer_outgrows_the_targets_positions():
    (answer,) = generate(tiny_target("gpt2", max_position_embeddings=8), [[0, 9, 10]], (0,), 50)
    assert len(answer.tokens) == 8


@pytest.mark.parametrize("changes", [{}, {"template": None}])
def test_the_target_writes_varied_prompts_from_its_seed(changes):
    target = tiny_target(**changes)
    first, again = (write_prompts(target, 8, torch.Generator().manual_seed(1)) for _ in range(2))
    assert first == again
    assert len(set(first)) >= 7
    assert not any("<s>" in prompt or "</s>" in prompt for prompt in first)
