"""The C renderer. Its output is C99 with no heap and no global state. The caller gives it scratch memory."""
