"""Try distrain's promises on the user's own code, by experiment."""
