"""The sizes that the kernels take. The front end and the dialect's verifier both hold to these."""

DEFAULT_GROUP = 128
GROUP_SIZES = 64, DEFAULT_GROUP  # of activations that are rounded together
HEAD_SIZES = 64, 128, 256
NORM_MULTIPLE = 16
PAIRS_MULTIPLE = 16
MOST_TOP_K = 256
