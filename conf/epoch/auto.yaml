# length for map-style data, exhaust for a stream.
name: auto
