"""Operators of other packages than PyTorch, whose schemas leave out what is uninitialised."""

from trainprobe.operators.entry import Op

VENDORS = [
    # flash-attn: the dropout mask and the generator's state, and a padded scratch buffer.
    Op("_flash_attn_forward _flash_attn_varlen_forward", opaque=(2, 3)),
    Op("_flash_attn_backward _flash_attn_varlen_backward", opaque=(0,)),
]
