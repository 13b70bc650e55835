"""``scaled_dot_product_attention`` over a sharded sequence."""
