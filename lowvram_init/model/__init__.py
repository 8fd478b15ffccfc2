"""A model that is built and not yet loaded."""
