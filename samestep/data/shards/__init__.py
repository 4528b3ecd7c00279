"""Token shards: other trainers' and our own, read in place as one run of tokens."""
