"""The HTTP and gRPC servers. They never import torch."""
