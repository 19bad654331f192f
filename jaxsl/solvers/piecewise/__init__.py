"""The methods for losses that are made of straight pieces."""
