"""What a model takes and gives, the targets, the settings and the errors. Every other package builds on these."""
