"""Writes what `tokenizers` and `transformers` give into the case files in data/.

To add a case, add its input to the file and run this with tests/reference/requirements.txt.
"""

import json
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).parent / "data"


def read(name):
    return (DATA / name).read_text(encoding="utf-8")


def write(name, lists):
    """One item a line, so that a change shows as a small diff."""
    parts = (
        f'"{key}": [\n' + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "\n]"
        for key, items in lists.items()
    )
    (DATA / name).write_text("{" + ",\n".join(parts) + "}\n", encoding="utf-8")


def record_ids():
    cases = json.loads(read("tokenizer_cases.json"))
    for variant in cases["variants"]:
        settings = json.loads(read("tokenizer.json")) | variant["settings"]
        settings["model"] |= variant["model"]
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        variant["ids"] = [tokenizer.encode(text).ids for text in cases["texts"]]
    write("tokenizer_cases.json", cases)


def record_prompts():
    cases = json.loads(read("template_cases.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(DATA / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )

    def render(source, messages, **variables):
        try:
            return tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **variables
            )
        except (TemplateError, TypeError, ValueError, ZeroDivisionError):
            return None

    for snippet in cases["snippets"]:
        snippet["text"] = render(snippet["source"], **cases["variables"][0])
    for chat in cases["chats"]:
        chat["text"] = render(read("headers.jinja"), **chat["variables"])
    write("template_cases.json", cases)


if __name__ == "__main__":
    record_ids()
    record_prompts()
