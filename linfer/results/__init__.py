"""Immutable results classes with labelled output, and loading of saved results."""
