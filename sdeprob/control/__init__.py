"""Finding the best policy for a known model."""
