"""Text to tokens: tokenizing, .bin/.idx datasets and blends."""
