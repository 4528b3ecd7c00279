"""A sweep over learning rates, in one process. Run it again, and it goes on where it was stopped.

python examples/sweep.py [key=value ...]
"""

import sys

import samestep


def is_hopeless(line: dict) -> bool:
    return line["step"] >= 50 and (line["loss"] is None or line["loss"] > 4)


if __name__ == "__main__":
    base = samestep.load_recipe("quickstart", ["run_dir=runs/sweep", *sys.argv[1:]])
    for lr in (1e-3, 3e-3, 1e-2):
        overrides = {"optim.lr": lr, "run_dir": f"{base.run_dir}/lr-{lr:g}"}
        result = samestep.Trainer(base, overrides, on_step=is_hopeless).fit()
        print(f"lr {lr:g}: {result.status} at step {result.step}, val_loss {result.metrics.get('val_loss')}")
        if result.status == "stopped" and not is_hopeless(result.metrics):
            sys.exit(75)  # by a signal, which was meant for the whole sweep
