"""The heavy neighbour: requests at and beyond every limit, while a probe times small ones."""
