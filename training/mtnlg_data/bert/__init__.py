"""BERT's samples: masked language modelling, labelled examples and their metrics."""
