"""The editable graph of a model, its interpreter, and exact simplifications of it."""
