"""The step from a row to a prediction: lags, scaling, the target transform and late labels."""
