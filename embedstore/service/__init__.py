"""The store over HTTP, and what the routes of the other packages stand on."""
