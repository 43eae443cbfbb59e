"""Lossless speculative decoding for SGLang with DFlash drafters and the LiLiCorr selector."""
