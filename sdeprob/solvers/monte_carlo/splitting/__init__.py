"""Rare events, by splitting and importance sampling with an importance function that is learned."""
