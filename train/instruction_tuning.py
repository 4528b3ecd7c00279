"""Instruction-tune a model. It takes the arguments of `samestep train`; the default recipe is llama-instruct.

accelerate launch --config_file accelerate_configs/8gpu.yaml train/instruction_tuning.py [RECIPE] [key=value]
"""

import sys

from samestep.cli import train_script

if __name__ == "__main__":
    sys.exit(train_script("llama-instruct"))
