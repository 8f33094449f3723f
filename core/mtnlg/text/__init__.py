"""Tokenizers, chat templates and BERT's inputs."""
