"""Pretrain a model. It takes the arguments of `samestep train`; the default recipe is gpt2-124m.

accelerate launch --config_file accelerate_configs/8gpu.yaml train/pretrain.py [RECIPE] [key=value ...]
"""

import sys

from samestep.cli import train_script

if __name__ == "__main__":
    sys.exit(train_script("gpt2-124m"))
