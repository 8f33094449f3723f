"""From sharded logits to tokens: sampling, penalties and grammars."""
