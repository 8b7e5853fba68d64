"""Discovery on a store's datasets: run folders, and what is done with them."""
