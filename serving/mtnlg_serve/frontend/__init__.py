"""From a request to the engine's input, and from its output to text. It never imports torch."""
