"""The torch back end: the model definition as it stands, on any device."""
