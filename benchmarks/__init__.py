"""Speed, start-up and memory measurements of downhill and its peers."""
