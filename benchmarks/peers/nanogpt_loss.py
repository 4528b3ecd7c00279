"""A nanoGPT checkpoint's loss over the whole of val.bin, by its own model. Run it inside the checkout."""

import sys
from importlib import import_module

import numpy as np
import torch

if __name__ == "__main__":
    sys.path.insert(0, ".")
    theirs, saved = import_module("model"), torch.load(sys.argv[1])
    model = theirs.GPT(theirs.GPTConfig(**saved["model_args"])).eval()
    model.load_state_dict(
        {name.removeprefix("_orig_mod."): tensor for name, tensor in saved["model"].items()}
    )

    ids = torch.from_numpy(np.fromfile(sys.argv[2], np.uint16).astype(np.int64))
    rows = ids.unfold(0, 65, 64)
    with torch.no_grad():
        sums = [
            model(part[:, :-1], part[:, 1:].contiguous())[1].item() * len(part) for part in rows.split(32)
        ]
    print(sum(sums) / len(rows))
