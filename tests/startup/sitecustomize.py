"""For the processes that tests start. Most only import torch and exit, which collections slow down."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
