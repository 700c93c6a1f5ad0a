"""The default fit's search for the best optimum, and its detection of outliers."""
