"""Generation over HTTP, gRPC and Python."""
