"""What each format reward asks for in a prompt, and a reply that earns it."""

from typing import NamedTuple


class Format(NamedTuple):
    instruction: str
    template: str  # of a reply that follows the instruction


FORMATS = {
    "think_format": Format(
        "Think inside <think> </think> tags, then give only the answer inside <answer> </answer> tags.",
        "<think>{reasoning}</think><answer>{answer}</answer>",
    ),
    "answer_format": Format("Give only the answer inside <answer> </answer> tags.", "<answer>{answer}</answer>"),
    "boxed_format": Format("Reason step by step, and put the answer in \\boxed{}.", "{reasoning}\n\\boxed{{{answer}}}"),
}
NO_FORMAT = Format("", "{answer}")
