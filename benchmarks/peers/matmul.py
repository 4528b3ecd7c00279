"""The 124M model's MLP matmul alone, into memory that is already there: the most that a step could reach."""

import json
import time

import torch

if __name__ == "__main__":
    left, right, out = torch.randn(2048, 768), torch.randn(768, 3072), torch.zeros(2048, 3072)
    seconds = []
    for _ in range(40):
        began = time.perf_counter()
        torch.mm(left, right, out=out)
        seconds.append(time.perf_counter() - began)
    print(json.dumps({"step_seconds": seconds}))
