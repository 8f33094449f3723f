"""Back ends: the ways to run one rank's share of the model."""
