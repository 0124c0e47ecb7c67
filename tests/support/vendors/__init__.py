"""Makes the stand-in device behave as the vendors' sources say. Only a subprocess may import it.

Files are cited from op-plugin 517f2e7, torch_npu 9e73e70, flash-attention 0251105 and Transformer
Engine d0067d0. Their kernels' arithmetic is not public or not repeated here: each computes in fp32.
"""
