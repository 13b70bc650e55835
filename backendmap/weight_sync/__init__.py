"""Weights for another live model or an inference engine: ``transfer`` and ``iter_state_dict``."""
