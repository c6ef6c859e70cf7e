"""The benchmarks. Each table of figures is made by a function that yields its rows, as dicts of text by column."""
