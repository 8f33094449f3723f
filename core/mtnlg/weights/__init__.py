"""Sources of weights, their files, their dtypes and their quantization."""
