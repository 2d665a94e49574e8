"""Saved models: the schema, the codec, migrations and the archive."""
