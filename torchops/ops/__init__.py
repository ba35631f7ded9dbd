"""The public functions, a module for each family. Each is declared once, with `declare`."""
