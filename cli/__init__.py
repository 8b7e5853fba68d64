"""The `embedstore` command."""
