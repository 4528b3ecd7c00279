"""Plain text as rows: where each source lies, and which of its tokens are held out."""
