"""Writes the prompts that the bundled drafter was trained on, from public data sets.

The drafter's README lists the files that SOURCES must hold. A prompt that shares a run of words
with Spec-Bench is left out, so that the benchmark stays unseen.
"""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

SHARED_WORDS = 8
SUMMARY_REQUESTS = (
    "Summarize this article.\n\n{}",
    "{}\n\nWhat are the main points of this text?",
    "Write a short summary: {}",
    "Give me the gist of the following story.\n{}",
    "{}\n\nTL;DR",
    "Rewrite this in simpler words.\n\n{}",
)
PASSAGE_REQUESTS = (
    "{passages}\n\n{question}",
    "Answer from the passages below.\n\n{passages}\n\nQuestion: {question}",
    "{question}\n\nContext:\n{passages}",
    "{passages}\n{question} Explain your answer.",
)
TRANSLATION_REQUESTS = (
    "Translate this {language} sentence into English: {text}",
    "What does this mean in English?\n{text}",
    "{language} to English: {text}",
    'Please translate: "{text}"',
)
LANGUAGES = {"deu": "German", "fra": "French", "spa": "Spanish"}


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def chat(sources: Path, rng: random.Random) -> Iterator[str]:
    for name in ("seed_tasks.jsonl", "user_oriented_instructions.jsonl"):
        for task in records(sources / name):
            yield f"{task['instruction']}\n\n{task['instances'][0]['input']}"
    # Only Dolly's instructions are read, so those that point to a text are of no use.
    instructions = [row["instruction"] for row in records(sources / "dolly.jsonl")]
    points_to_text = re.compile(r"text|passage|paragraph|article|above|below|provided", re.I)
    yield from rng.sample([text for text in instructions if not points_to_text.search(text)], 3000)


def code(sources: Path, rng: random.Random) -> Iterator[str]:
    yield from rng.sample([row["text"] for row in records(sources / "mbpp.jsonl")], 450)
    for row in records(sources / "HumanEval.jsonl"):
        yield f"Complete this function.\n\n```python\n{row['prompt'].strip()}\n```"


def questions(sources: Path, rng: random.Random) -> Iterator[str]:
    for row in rng.sample(json.loads((sources / "trainmodel.json").read_text()), 900):
        yield rng.choice([row["qText"], row["qText"].capitalize()])


def maths(sources: Path, rng: random.Random) -> Iterator[str]:
    # The first 1,200 questions went into the drafter that training starts from.
    yield from (
        row["question"] for row in rng.sample(records(sources / "train.jsonl")[1200:], 1200)
    )


def translation(sources: Path, rng: random.Random) -> Iterator[str]:
    for short, language in LANGUAGES.items():
        lines = (sources / f"newstest2019-ref.{short}.txt").read_text().splitlines()
        for text in rng.sample(lines, 400):
            yield rng.choice(TRANSLATION_REQUESTS).format(language=language, text=text)


def documents(sources: Path, rng: random.Random) -> Iterator[str]:
    for pattern in ("cnn_*.jsonl", "quoref_*.jsonl", "adversarial_*.jsonl"):
        prompts = [row["prompt"] for path in sorted(sources.glob(pattern)) for row in records(path)]
        yield from rng.sample(prompts, len(prompts) * 2 // 3)
    for path in sorted(sources.glob("*-Txt/*.txt")):
        words = path.read_text(encoding="utf-8-sig").split(" ")
        yield rng.choice(SUMMARY_REQUESTS).format(" ".join(words[: rng.randint(120, 700)]))
    for article in json.loads((sources / "xquad.en.json").read_text())["data"]:
        for paragraph in article["paragraphs"]:
            others = [other for other in article["paragraphs"] if other is not paragraph]
            shown = [paragraph, *rng.sample(others, rng.randint(0, 3))]
            rng.shuffle(shown)
            yield rng.choice(PASSAGE_REQUESTS).format(
                passages="\n".join(passage["context"] for passage in shown),
                question=rng.choice(paragraph["qas"])["question"],
            )


def word_runs(text: str) -> set[tuple[str, ...]]:
    """Return every run of `SHARED_WORDS` words, or the whole text if it is shorter."""
    words = re.findall(r"\w+", text.lower())
    starts = range(max(1, len(words) - SHARED_WORDS + 1))
    return {tuple(words[start : start + SHARED_WORDS]) for start in starts}


def main(
    sources: Annotated[Path, typer.Argument(help="The folder with the data sets' files.")],
    spec_bench: Annotated[Path, typer.Argument(help="Spec-Bench's question.jsonl.")],
    output: Annotated[Path, typer.Argument(help="The JSON Lines file to write.")],
) -> None:
    unseen = set().union(*(word_runs(" ".join(row["turns"])) for row in records(spec_bench)))
    rng = random.Random(0)
    with output.open("w") as file:
        for kind in (chat, code, questions, maths, translation, documents):
            prompts = [text.strip() for text in kind(sources, rng)]
            kept = [text for text in prompts if unseen.isdisjoint(word_runs(text))]
            for text in kept:
                print(json.dumps({"category": kind.__name__, "prompt": text}), file=file)
            print(f"{kind.__name__}: {len(kept)} prompts, and {len(prompts) - len(kept)} left out")


if __name__ == "__main__":
    typer.run(main)
