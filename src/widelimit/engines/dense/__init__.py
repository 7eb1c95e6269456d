"""The dense engine: the whole tensors of one pair, in products of matrices with fused passes between them."""
