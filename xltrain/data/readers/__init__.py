"""One reader for each kind of source: lists of batches, map-style loaders and streams."""
