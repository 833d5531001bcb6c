"""The HTML report about a bundle, for the person who approves its deployment."""
