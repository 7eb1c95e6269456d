"""The dense engine: whole tensors of pairs, in batched products with fused passes between them."""
