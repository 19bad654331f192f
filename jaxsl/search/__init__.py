"""Finding the nearest rows, in tiles of bounded size."""
