"""Triton's protocols: the KServe v2 gRPC service, and the generate routes over HTTP."""
