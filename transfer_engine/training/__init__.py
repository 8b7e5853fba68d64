"""The one training loop, and what it needs to survive a kill and to span machines."""
