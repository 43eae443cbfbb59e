"""Rollouts for RL without a server: `python examples/rollouts.py TARGET DRAFTER QUESTION...`."""

import json
import sys

import sglang
from transformers import AutoTokenizer


def main(target: str, drafter: str, *questions: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(target)
    engine = sglang.Engine(
        model_path=target,
        speculative_algorithm="LILICORR",
        speculative_draft_model_path=drafter,
        speculative_num_draft_tokens=8,  # A fixed width starts sooner, and repeats its steps.
        cuda_graph_max_bs_decode=2,
        return_hidden_states_mode="last",
    )
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    for seed in range(2):
        sampling = {"temperature": 1, "top_k": 50, "max_new_tokens": 64, "sampling_seed": seed}
        answers = engine.generate(
            input_ids=prompts,
            sampling_params=sampling,
            return_logprob=True,
            return_hidden_states="last",
        )
        for question, answer in zip(questions, answers, strict=True):
            facts = answer["meta_info"]
            rollout = {
                "question": question,
                "seed": seed,
                "tokens": answer["output_ids"],
                "logprobs": [entry[0] for entry in facts["output_token_logprobs"]],
                "state": facts["hidden_states"],
                "steps": facts.get("spec_verify_ct", 0),
            }
            print(json.dumps(rollout), flush=True)
        # A trainer would now send new weights. Any of the `update_weights_*` methods will do.
        is_updated, message, *_ = engine.update_weights_from_disk(target)
        if not is_updated:
            raise SystemExit(message)
    engine.shutdown()


if __name__ == "__main__":  # The engine spawns processes, which import this file again.
    main(*sys.argv[1:])
