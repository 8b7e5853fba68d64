"""The commands, by subject. Each parses, makes one library call and prints."""
