"""Where workers run: in the calling process, in its children, on Ray, or under a launcher."""
