"""Gated DeltaNet's convolution and gated delta rule, over packed sequences.

For each value head the rule keeps a state S, [key_dim, value_dim], and each token does

    S = exp(g) * S
    S = S + beta * outer(k, v - k @ S)
    output = q @ S / sqrt(key_dim)

Every kernel takes the same arguments, and returns the output in the shape and dtype of `v`:

    q, k: [batch, seq_len, num_key_heads, key_dim], with heads of unit length.
    v: [batch, seq_len, num_value_heads, value_dim]. Consecutive value heads share a key head.
    g, beta: fp32 [batch, seq_len, num_value_heads].

A `g` of -inf empties the state, and so starts a packed example. Unlike cu_seqlens, that needs no
table of chunks, whose size would change with each batch and have to be read by the host.
"""
