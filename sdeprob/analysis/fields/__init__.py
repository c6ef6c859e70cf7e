"""The law of the return at every start in a region."""
