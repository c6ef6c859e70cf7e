"""Dynamic programming on sketches, which are the means of features of the return (Wenliang and others, 2024)."""
