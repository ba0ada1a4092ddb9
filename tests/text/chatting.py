"""Short ways to write chats, and small tokenizers for the templates that trl ships."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers

import infeed

SHIPPED = Path(find_spec("trl").origin).parent / "chat_templates"

# The end token of each family, by the start of a template's name.
_ENDS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion|gemma": "<eos>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "lfm|nemotron|qwen|smollm": "<|im_end|>",
    "llama": "<|eot_id|>",
    "llava|mistral": "</s>",
    "muse": "<|eot|>",
    "": "<|endoftext|>",
}
_TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|s|image)>|\[/?[A-Z_]{4,}\]")

SCHEMA = {
    "name": "price",
    "description": "What a thing costs.",
    "parameters": {"type": "object", "properties": {"thing": {"type": "string", "description": "Its name."}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(*arguments, content="", **more):
    made = [
        {"type": "function", "id": f"id000000{i}", "function": {"name": "price", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    return reply(content, tool_calls=made, **more)


def result(content, number=0):
    return {"role": "tool", "name": "price", "tool_call_id": f"id000000{number}", "content": content}


def source_of(name):
    return (SHIPPED / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer_of(name):
    """A token for each byte, and for each special token that the template writes."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(bytewise.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = bytewise, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_TOKEN.findall(source_of(name)))))
    end = next(token for start, token in _ENDS.items() if re.match(start, name))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=end, chat_template=source_of(name)
    )


def decoded(example, tokenizer):
    """Its text, and that of each turn."""
    ids, turns = example["input_ids"], example.get("target_turns", example["input_ids"][:0])
    learnt = [tokenizer.decode(ids[turns == turn].tolist()) for turn in range(1, turns.max(initial=0) + 1)]
    return tokenizer.decode(ids.tolist()), learnt


def written(name, chat, tools=None, **options):
    """`decoded` for one chat under a shipped template."""
    row = chat if isinstance(chat, dict) else {"messages": chat, "tools": tools}
    return decoded(infeed.load([row], tokenizer=tokenizer_of(name), **options)[0], tokenizer_of(name))
