"""Documents to token shards."""

from samestep.data.prepare.preparing import Prepared, prepare

__all__ = ["Prepared", "prepare"]
