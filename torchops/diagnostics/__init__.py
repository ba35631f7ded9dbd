"""The tools that show what torchops does with a program: explain, compare and run."""
