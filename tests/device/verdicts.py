"""Judges answers: did they take the intended path, and are they those of `vllm serve`?"""

import json

from harness.cluster import Api
from tests.device.answers import Answer
from tests.support.answers import comparable, joined, plain

# In 16 bits a sum depends on its order, in vLLM too. The KV of another prompt is off by whole units.
_HALF_PRECISION_TOLERANCE = 0.35


def not_handed_off(answers: list[Answer]) -> list[str]:
    return [
        f"{answer.name}: {[step.get('note') or step['state'] for step in answer.record['timeline']]}"
        for answer in answers
        if [step["state"] for step in answer.record["timeline"]][1:]
        != ["prefilling", "transferring", "generating", "finished"]
    ]


def not_moved(answers: list[Answer]) -> list[str]:
    return [f"{answer.name}: was not moved" for answer in answers if len(answer.record["generation_workers"]) < 2]


class Judge:
    """`is_exact` is for float32, where the tokens must be equal."""

    def __init__(self, vllm: Api, *, is_exact: bool) -> None:
        self._vllm, self._is_exact = vllm, is_exact
        self._expected: dict[str, dict] = {}

    def wrong(self, answers: list[Answer]) -> list[str]:
        verdicts = ((each, self._differs(each) if self._is_exact else self._strays(each)) for each in answers)
        return [f"{answer.name}: {why}" for answer, why in verdicts if why]

    def _differs(self, answer: Answer) -> str | None:
        key = json.dumps(answer.body)
        if key not in self._expected:
            self._expected[key] = joined(self._vllm.events(answer.body))
        for index in range(answer.body.get("n", 1)):
            ours, theirs = answer.choices[index], self._expected[key][index]
            if ours["token_ids"] != theirs["token_ids"]:
                return f"choice {index} has the tokens {ours['token_ids']}, not {theirs['token_ids']}"
            if self._ends_inside_character(answer.body["prompt"]):
                ours, theirs = (choice | {"text": None} for choice in (ours, theirs))
            if plain(ours) != comparable(theirs):
                return f"choice {index} has the same tokens, but other text or logprobs"
        return None

    def _ends_inside_character(self, prompt: list[int]) -> bool:
        """Random tokens may. vLLM then repeats the prompt in the answer's text, and Baton does not."""
        reply = self._vllm.http.post("/detokenize", json={"tokens": prompt}).raise_for_status()
        return reply.json()["prompt"].endswith("\ufffd")

    def _strays(self, answer: Answer) -> str | None:
        """A near tie may fall either way, so vLLM is asked how likely it finds each token that Baton chose."""
        if "structured_outputs" in answer.body:
            return None  # its logprobs are among the tokens that the grammar allows
        for index in range(answer.body.get("n", 1)):
            tokens, logprobs = answer.choices[index]["token_ids"], answer.choices[index]["logprobs"]["token_logprobs"]
            scored = {"prompt": answer.body["prompt"] + tokens, "echo": True, "logprobs": 0, "max_tokens": 0}
            theirs = self._vllm.post(scored).json()["choices"][0]["logprobs"]["token_logprobs"]
            worst = max(abs(a - b) for a, b in zip(logprobs[-len(tokens) :], theirs[-len(tokens) :], strict=True))
            if worst > _HALF_PRECISION_TOLERANCE:
                return f"a logprob of choice {index} is off by {worst:.2f}"
        return None
