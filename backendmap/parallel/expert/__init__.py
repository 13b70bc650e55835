"""Mixtures of experts: what a layer of them is, and how `ep` and `tp` shard it."""
