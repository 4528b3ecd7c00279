"""Prints what the Transformers on the path makes of some model folders."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = ["the quick fox", " opens with a space", "two  spaces\n\n1234 café 🙂", "<s>a</s> b<|endoftext|>c"]
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "a dog"}]


def read(folder):
    found = {}
    if any(folder.glob("*.safetensors")):
        with torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(folder)
            found["logits"] = model(torch.arange(3, 43)[None], use_cache=False).logits[0, -1].tolist()
    if (folder / "tokenizer.json").is_file():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        found["inputs"] = dict(tokenizer(TEXTS))
        found["texts"] = [tokenizer.decode(ids) for ids in found["inputs"]["input_ids"]]
        found["special"] = sorted(tokenizer.all_special_ids)
        found["side"] = tokenizer.padding_side
        if tokenizer.chat_template:
            found["chat"] = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    return found


if __name__ == "__main__":
    sys.modules["kernels"] = None  # one that is installed beside Transformers 5 needs a newer Hub client
    print(json.dumps([read(Path(name)) for name in sys.argv[1:]]))
