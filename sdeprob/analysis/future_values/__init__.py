"""The law of the mean remaining return on future dates."""
