"""`convert`, and how a file that is shipped stores its weights."""
