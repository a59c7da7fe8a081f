"""The shapes that the kernels behind `tq.nn` take. The front end and the dialect's verifier both hold to these."""

HEAD_SIZES = 64, 128, 256
NORM_MULTIPLE = 16
PAIRS_MULTIPLE = 16
MOST_TOP_K = 256
