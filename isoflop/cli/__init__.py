"""The command line: flags in, one library call, output to the terminal."""
