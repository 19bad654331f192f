"""Results as text, HTML and data frames."""
