# epoch=length for map-style data, and epoch=exhaust for a stream.
name: auto
