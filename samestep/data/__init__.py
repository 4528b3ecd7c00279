"""Tokenizers, readers, shards, chat rendering, packing, mixing and the row stream."""
