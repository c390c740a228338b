"""Other libraries' interfaces over Headrace."""
