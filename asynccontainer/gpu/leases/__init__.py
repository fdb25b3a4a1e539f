"""Who holds which GPU, among all the engines of a host."""
