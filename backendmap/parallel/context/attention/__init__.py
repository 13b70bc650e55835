"""``scaled_dot_product_attention`` over a sequence that is split."""
