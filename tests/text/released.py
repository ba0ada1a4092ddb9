"""Data whose tokens the second revision corrects. Run by the first release, this wrote `fixtures/text_v1`."""

import json
import os
import string
import sys
from pathlib import Path

import tokenizers
import transformers

import infeed

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"


def spaced_tokenizer():
    """A token for each character, with <s> and a space before a text."""
    tokens = ["<unk>", "<s>", "</s>", "\u2581", *string.printable]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def _chat(n, **more):
    turns = [("user", "a" * n), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    return {
        "messages": [{"role": role, "content": content, **(more if content == "b" else {})} for role, content in turns]
    }


ROWS = {
    "pairs": [{"prompt": "a" * (1 + n % 13), "response": "b" * (1 + n % 7)} for n in range(40)],
    "doubled": [{"text": "<s>" + "a" * (1 + n % 19)} for n in range(40)],
    "weights": [_chat(n, weight=0) for n in range(1, 41)],
    "alpaca": [{"instruction": "a" * (1 + n % 9), "output": "b", "system": "s" * (n % 5)} for n in range(40)],
    "two": [{"text": "a" * (1 + n % 9), "text_pair": "b" * (1 + n % 5)} for n in range(40)],
    # These are as they were.
    "texts": [{"text": "a" * (1 + n % 19)} for n in range(40)],
    "chats": [_chat(n) for n in range(1, 41)],
}
POLICIES = {"whole": lambda: infeed.Fixed(3), "split": lambda: infeed.Fixed(3, max_length=8, oversize="split")}


def loader(rows, kind, policy):
    tokenizer = spaced_tokenizer()
    data = (
        infeed.stream(rows, window=16, tokenizer=tokenizer)
        if kind == "stream"
        else infeed.load(rows, tokenizer=tokenizer)
    )
    return infeed.Loader(data, POLICIES[policy](), prefetch=0)


def ids_from(steps):
    return [int(i) for ids, _ in steps for i in ids if i >= 0]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["INFEED_CACHE"] = "cache"
    states = {}
    for name, rows in ROWS.items():
        for kind in ("source", "stream"):
            for policy in POLICIES:
                steps = (running := loader(rows, kind, policy)).with_ids()
                seen = ids_from(next(steps) for _ in range(7))
                states[f"{name} {kind} {policy}"] = {"state": running.state_dict(), "seen": seen}
    Path("states.json").write_text(json.dumps(states))
    for name in ("pairs", "doubled", "texts"):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name][:3]))
        infeed.prepare(f"{name}.jsonl", name, tokenizer=spaced_tokenizer())
    infeed.load("pairs.jsonl", tokenizer=spaced_tokenizer())
