"""The law of the value `V(t, X_t)` on future dates, where `V` is the mean of the return that remains."""
