"""Requests that the real-model tests have in common."""

import random

GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1, "seed": 7}
PENALTIES = {"presence_penalty": 1.0, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
STORY = "Once upon a time, in a small village by the sea,"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}, "unit": {"enum": ["celsius", "fahrenheit"]}},
            "required": ["city", "unit"],
            "additionalProperties": False,
        },
    },
}
NAMED_TOOL = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}


def chat(text, **fields) -> dict:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 12, **GREEDY} | fields


def complete(prompt=STORY, **fields) -> dict:
    return {"prompt": prompt, "max_tokens": 12, **GREEDY} | fields


def saying(text: str) -> dict:
    """Leaves the model no choice, for features that one so small would never use by itself."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 150}


def random_tokens(count: int, seed=None) -> list[int]:
    return random.Random(seed).choices(range(1000, 9000), k=count)
