"""``loss_parallel``: a head whose logits are computed only as far as they are used."""
