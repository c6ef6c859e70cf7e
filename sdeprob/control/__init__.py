"""Finding the best policy of a known model."""
