"""The two kinds of model that users declare, whose methods lead to every other package."""
