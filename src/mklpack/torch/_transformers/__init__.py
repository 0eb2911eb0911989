"""The Mamba layers of the transformers library, which is never imported here."""
