"""Whether two checkouts' trainers make the same weights, bit for bit, from the same records and seed."""
