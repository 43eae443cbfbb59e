"""Reads the user's prompts into a run's folder, and tells the user what was read."""

from __future__ import annotations

from itertools import chain

from transformers import PreTrainedTokenizerBase

from sglang_lilicorr.data import Conversation, ReadOptions, chat, read_prompts
from sglang_lilicorr.data.given_answers import split_answer
from sglang_lilicorr.data.messages import RAW
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import Settings
from sglang_lilicorr.training.spool import Spool

_BLANK: Conversation = [{"role": "user", "content": "[text left out]"}]


def spool_prompts(settings: Settings, folder: RunFolder, report: Report) -> None:
    """Copy the prompts into the run's folder, unless a run that is being resumed has them."""
    report.doing("Reading the prompts")
    answers = 0
    # A server records only what it writes itself.
    uses_answers = settings.given_answers > 0 and not settings.server

    def count_answer(conversation: Conversation) -> Conversation:
        nonlocal answers
        prompt, answer = split_answer(conversation)
        answers += answer is not None
        return conversation if uses_answers else prompt

    if not folder.continues(settings):
        reading = ReadOptions(
            settings.prompt_field, settings.encoding, report.say, with_answers=True
        )
        sources = (read_prompts(source, reading) for source in settings.prompts)
        Spool.write(folder.spool, map(count_answer, chain.from_iterable(sources)))
    count = len(Spool(folder.spool, settings.seed))
    report.say(f"Read {count:,} prompts." if count else "The target writes its own prompts.")
    if answers and uses_answers:
        report.say(
            f"{answers:,} have an answer. Training uses {settings.given_answers:.0%} of those "
            "(--given-answers) unless they are very short, and the target answers the rest."
        )
    elif answers:
        cause = "--server" if settings.server else "--given-answers 0"
        report.say(f"{answers:,} have an answer, which is not used under {cause}.")


def show_first_prompt(spool: Spool, tokenizer: PreTrainedTokenizerBase, report: Report) -> None:
    """Show one prompt as the model sees it, so that a wrong template or field is noticed early.

    Users' text is private. So only the chat template is shown if the output is not a terminal, or
    if the prompt is raw text or tokens, as in a server's request log.
    """
    for prompt, _ in map(split_answer, spool.read(0, 1)):
        is_shown = report.is_terminal and prompt[0]["role"] != RAW
        report.show_prompt(tokenizer.decode(chat.encode(tokenizer, prompt if is_shown else _BLANK)))
