"""The command line. Each command has one module, which parses its options, calls the library and prints the result."""
