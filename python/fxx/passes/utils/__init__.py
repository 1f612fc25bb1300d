"""Parts for writing passes."""
