"""Saved formats: serialization, format versions and migrations. Old names appear only here."""
