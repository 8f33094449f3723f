"""The tasks of decoders and encoders, each written once for HTTP, gRPC and `LLM`."""
