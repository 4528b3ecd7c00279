"""Documents to token shards."""

from samestep.data.prepare.command import Prepared, prepare

__all__ = ["Prepared", "prepare"]
