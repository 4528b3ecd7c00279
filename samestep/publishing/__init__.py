"""Export, import, the model card and the Hub."""
