"""Triton's protocols: KServe v2 over gRPC and HTTP, and the generate routes."""
